"""Run the code of the manual's pages, as a reader would.

    python docs/run_pages.py docs/gallery.md
    python .ci/mirror.py python docs/run_pages.py docs/tutorials/*.md

A page's `python` and `sh` blocks run in order, in an empty directory. Readers do not see two kinds
of comment: `<!-- setup ... -->` holds Python that creates the data and files that the page assumes,
and `<!-- assert ... -->` checks a finding that the text reports. With `--update`, the `text` block
after a block of code receives its output, and the images after that receive its figures.
"""

import argparse
import io
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import chdir, redirect_stdout
from pathlib import Path

import matplotlib.pyplot as plt

STEP = re.compile(
    r"^<!-- (?:setup\s|(?=assert ))(?P<hidden>.*?)\s-->$"
    r"|^```(?P<language>python|sh)\n(?P<code>.*?)^```\n"
    r"(?:\n```text\n(?P<printed>.*?)^```\n)?"
    r"(?P<images>(?:\n!\[[^\n]*\)\n)*)",
    re.MULTILINE | re.DOTALL,
)


def run_page(page, update):
    namespace = {}

    def run_step(step):
        kind = "hidden" if step["hidden"] else "code"
        if step["language"] == "sh":
            printed = subprocess.check_output(["sh", "-ec", step[kind]], text=True)
        else:
            # Blank lines make a traceback name the page's own line.
            padding = "\n" * step.string.count("\n", 0, step.start(kind))
            with redirect_stdout(io.StringIO()) as stream:
                exec(compile(padding + step[kind], page, "exec"), namespace)
            printed = stream.getvalue()
        images = re.findall(r"\]\((.*)\)", step["images"] or "")
        figure_numbers = plt.get_fignums() if images else []
        for number, image in zip(figure_numbers, images, strict=True):
            target = page.parent / image if update else io.BytesIO()
            plt.figure(number).savefig(target, dpi=120, metadata={"Software": None})
        plt.close("all")
        if step["printed"] is None:
            return step[0]
        before = step.string[step.start() : step.start("printed")]
        after = step.string[step.end("printed") : step.end()]
        return before + re.sub(r"(?m) +$", "", printed) + after

    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        if data := os.environ.get("STORM_JAX_DATA"):  # Readers download these themselves.
            shutil.copy(Path(data) / "regulators/collectri_human.tsv.gz", "collectri.tsv.gz")
            shutil.copy(Path(data) / "timecourse/pancreas_bastidas2019.h5ad", "pancreas.h5ad")
            Path("counts").symlink_to(Path(data).resolve() / "labeling/herzog_chase")
        text = STEP.sub(run_step, page.read_text(encoding="utf-8"))
    if update:
        page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pages", nargs="+", type=Path)
    parser.add_argument("--update", action="store_true", help="rewrite outputs and images")
    arguments = parser.parse_args()
    plt.switch_backend("Agg")
    for page in arguments.pages:
        print(f"Running {page}", flush=True)
        run_page(page.resolve(), arguments.update)
