"""Every example, notebook and README snippet runs unchanged, and gives the expected result."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RATES_ARE_ACCURATE = (
    "(adata.var['storm_gamma'] / adata.var['true_gamma'] - 1).abs().median() < 0.1"
    " and (vel.obs['velocity_q_value'] < 0.05).mean() > 0.8"
)
TFS_ARE_RECOVERED = "adata.uns['true_tfs']['tf'].isin(adata.uns['cshmm']['tfs']['tf']).mean() > 0.8"
CONDITIONS = {  # For the programs that do not end with an assertion of their own.
    "README-0": RATES_ARE_ACCURATE,
    "README-1": TFS_ARE_RECOVERED,
    "cshmm_paper_lung.py": "tfs['path'].nunique() > 1",
    "cshmm_quickstart.ipynb": TFS_ARE_RECOVERED,
    "cshmm_quickstart.py": TFS_ARE_RECOVERED,
    "storm_efficiency_gradient.py": "-5 < slope < -1",
    "storm_quickstart.ipynb": RATES_ARE_ACCURATE,
    "storm_quickstart.py": RATES_ARE_ACCURATE,
    "storm_tfs_in_hours.py": (
        "true_hours.index.isin(timing.query('q_value < 0.05')['tf']).mean() > 0.7"
    ),
}


def read_programs():
    programs = {path.name: path.read_text(encoding="utf-8") for path in ROOT.glob("examples/*.py")}
    for path in ROOT.glob("examples/*.ipynb"):
        cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
        sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
        programs[path.name] = re.sub(r"(?m)^%pip .*", "", "\n".join(sources))
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    snippets = re.findall(r"(?s)```python\n(.*?)```", readme)
    return programs | {f"README-{index}": snippet for index, snippet in enumerate(snippets)}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(read_programs()))
def test_program_gives_the_expected_result(name, tmp_path, request):
    program = read_programs()[name]
    if not re.search(r"(?m)^ *assert ", program):
        program += f"\nassert {CONDITIONS[name]}"
    if "= cshmm.datasets.lung(" in program:
        request.getfixturevalue("mirror")
    result = subprocess.run(
        [sys.executable, "-c", program],
        cwd=tmp_path,
        env=os.environ | {"MPLBACKEND": "Agg"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
