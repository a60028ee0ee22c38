"""The code has the structure that docs/contributing.md describes."""

import ast
import re
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import storm_jax as storm

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src"
EDGES = {"io", "tools", "plotting", "datasets", "html_report", "cli", "__init__"}
UPPER_LAYERS = ["io", "tools datasets", "plotting", "html_report", "cli"]
LAYERS = {  # From the bottom. Subpackages of one layer do not import each other.
    "storm_jax": ["models data", "estimators", "diagnostics velocity", *UPPER_LAYERS],
    "cshmm_jax": ["model", "em structure regulators", "fit analysis", *UPPER_LAYERS],
}


def list_imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def group_imports(package):
    """Map each top-level module or subpackage of `package` to the names that it imports."""
    imports = defaultdict(set)
    for path in (SOURCE / package).rglob("*.py"):
        part = path.relative_to(SOURCE / package).parts[0].removesuffix(".py")
        imports[part].update(list_imports(path))
    return imports


def find_files(pattern):
    paths = SOURCE.rglob("*.py")
    return {path.name for path in paths if re.search(pattern, path.read_text(encoding="utf-8"))}


@pytest.mark.parametrize("package", LAYERS)
def test_imports_point_down_the_layers(package):
    rank = {part: index for index, layer in enumerate(LAYERS[package]) for part in layer.split()}
    graph = {
        part: {name.split(".")[1] for name in names if name.startswith(f"{package}.")} - {part}
        for part, names in group_imports(package).items()
    }
    TopologicalSorter(graph).prepare()  # Raises on a cycle, also through unranked modules.
    subpackages = {path.parent.name for path in (SOURCE / package).glob("*/__init__.py")}
    assert subpackages <= rank.keys()
    for part in rank:
        assert not [other for other in graph[part] & rank.keys() if rank[other] >= rank[part]], part


@pytest.mark.parametrize("package", LAYERS)
def test_only_edge_layers_import_anndata_or_matplotlib(package):
    for part, names in group_imports(package).items():
        forbidden = [other for other in LAYERS if other != package]
        if part not in EDGES:
            forbidden += ["anndata", "matplotlib", *(f"{package}.{edge}" for edge in EDGES)]
            forbidden += [f"_storm_common.{name}" for name in ("annotations", "plotting", "files")]
        assert not [name for name in names if name.startswith(tuple(forbidden))], part


def test_input_layer_imports_no_estimator_or_diagnostic():
    forbidden = ("storm_jax.estimators", "storm_jax.diagnostics")
    assert not [name for name in group_imports("storm_jax")["io"] if name.startswith(forbidden)]


def test_shared_layer_imports_neither_package():
    names = set().union(*group_imports("_storm_common").values())
    assert not [name for name in names if name.startswith(tuple(LAYERS))]


@pytest.mark.parametrize(
    ("pattern", "expected_files"),
    [
        (r"(from|import) jaxopt", {"solver.py"}),
        (r"(from|import) dask", {"blocks.py"}),
        (r'\["format"\]', {"record.py"}),
        (r"compiler_options", set()),
    ],
)
def test_dependency_is_confined_to_one_module(pattern, expected_files):
    assert find_files(pattern) == expected_files


def test_fit_calls_the_documented_functions_in_order():
    page = (ROOT / "docs/contributing.md").read_text(encoding="utf-8")
    paragraph = page.split("## From the counts")[1].split("##")[0]
    documented = [f"storm_jax.{name}" for name in re.findall(r"`(\w+\.[\w.]+)`", paragraph)]
    adata, called = storm.datasets.simulate("stationary", n_cells=400, n_genes=60), {}

    def record_call(frame, *_):
        called.setdefault(f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}")

    previous_tracer = sys.gettrace()
    sys.settrace(record_call)
    try:
        storm.tl.fit(adata, duration="duration", method="steady_state")
    finally:
        sys.settrace(previous_tracer)
    assert len(documented) > 5
    assert [name for name in called if name in documented] == documented


@pytest.mark.slow
def test_importing_is_light_and_changes_no_setting():
    program = """
import gc, sys, anndata, jax
settings, loaded = dict(jax.config.values), set(sys.modules)
import storm_jax, cshmm_jax
assert all(jax.config.values[name] == value for name, value in settings.items())
assert gc.isenabled() and not gc.get_freeze_count()
assert not {"matplotlib", "bokeh", "dask", "scipy.stats"} & (set(sys.modules) - loaded)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
