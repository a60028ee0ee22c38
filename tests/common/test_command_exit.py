"""However a command exits, it prints one message and leaves no partial results."""

import os
import signal
import subprocess
import sys

import pytest

PROGRAM = """
import argparse, os, resource, sys, time
import anndata, jax, numpy
from _storm_common.command import add_output_options, stage_output_directory, run_command
from _storm_common.writing import write

def run_action(arguments):
    with stage_output_directory(arguments.out, ["a.h5ad"]) as directory:
        write(anndata.AnnData(numpy.ones((500, 500))), directory / "a.h5ad")
        {final_step}

parser = argparse.ArgumentParser(prog="program")
add_output_options(parser)
parser.set_defaults(action=run_action)
{setup}
sys.exit(run_command(parser, ["--out", "new/out"], "program"))
"""
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals and limits"),
]


def run_program(directory, setup="", final_step="pass", **options):
    command = [sys.executable, "-c", PROGRAM.format(setup=setup, final_step=final_step)]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    ("code", "status", "message"),
    [
        ({"setup": "resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))"}, 2, "too large"),
        ({"final_step": f"os.kill(os.getpid(), {signal.SIGTERM}); time.sleep(9)"}, 2, "SIGTERM"),
        ({"final_step": "raise KeyboardInterrupt"}, 130, "interrupted"),
        ({"final_step": "raise MemoryError"}, 2, "Out of memory"),
    ],
)
def test_an_aborted_run_prints_one_line_and_leaves_no_files(tmp_path, code, status, message):
    result = run_program(tmp_path, **code)
    assert result.returncode == status
    (line,) = result.stderr.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_compiled_programs_are_cached(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name[:4] != "JAX_"}
    environment["STORM_JAX_CACHE"] = str(tmp_path / "cache")
    result = run_program(tmp_path, final_step="jax.jit(lambda x: x + 1)(1)", env=environment)
    assert (result.returncode, result.stderr) == (0, "")
    assert list((tmp_path / "cache/compiled").iterdir())
