"""Timers and tables for the benchmarks."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import pandas as pd

BENCHMARK_DIRECTORY = Path(__file__).parent


class ProcessUsage(NamedTuple):
    wall_seconds: float
    peak_gigabytes: float
    cpu_seconds: float


def parse_peer_interpreter(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--peers", metavar="PYTHON", help="an interpreter that has the peers")
    return parser.parse_args().peers


def get_data_path(name):
    return Path(os.environ["STORM_JAX_DATA"]) / name


def time_call(function, repeats=1, clock=time.perf_counter):
    """Return the minimum time of `repeats` calls. Pass `time.process_time` for CPU time."""
    durations = []
    for _ in range(repeats):
        start = clock()
        function()
        durations.append(clock() - start)
    return min(durations)


def measure_process(*arguments, python=sys.executable, cwd=None):
    """Run a new interpreter with `arguments`, and return its `ProcessUsage`."""
    # A child inherits its parent's peak memory, so a small intermediate process starts it.
    result = subprocess.run(
        [sys.executable, __file__, python, *map(str, arguments)],
        cwd=cwd,
        capture_output=True,
        text=True,
    )
    if result.returncode:
        raise RuntimeError(result.stderr[-3000:])
    return ProcessUsage(*map(float, result.stdout.split()[-3:]))


def print_table(title, rows):
    table = pd.DataFrame(rows).to_string(index=False, float_format="{:.3g}".format, na_rep="-")
    print(f"\n{title}\n{table}", flush=True)


if __name__ == "__main__":
    start_time = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
    wall_seconds = time.perf_counter() - start_time
    print(wall_seconds, usage.ru_maxrss * 1024 / 1e9, usage.ru_utime + usage.ru_stime)
    sys.exit(bool(status))
