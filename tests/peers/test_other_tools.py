"""The manual's interoperability examples, as printed, in the real scVelo, CellRank and Dynamo.

They pin older dependencies than ours, so STORM_JAX_PEERS names an interpreter that has them.
"""

import os
import re
import subprocess
from contextlib import chdir
from pathlib import Path

import pytest

import storm_jax as storm

PAGE = (Path(__file__).parents[2] / "docs/other-tools.md").read_text(encoding="utf-8")
CODE = dict(re.findall(r"(?s)\n## ([^\n]*)\n(?:(?!\n## ).)*?```python\n(.*?)```", PAGE))
FORWARD = "time = {}.to_numpy(); assert ({} @ time > time).mean() > {}\n"
CHECKS = {
    "scVelo": FORWARD.format("vel.obs['true_time']", "scv.utils.get_transition_matrix(vel)", 0.8)
    + "assert vel.obs['velocity_confidence'].mean() > 0.8\n"
    + "top = vel.uns['rank_velocity_genes']['names']['Fate A'][:10]\n"
    + "assert vel.var.loc[top, 'true_changing'].mean() > 0.7\n",
    "CellRank": FORWARD.format("vel.obs['true_time']", "kernel.transition_matrix", 0.8),
    "scanpy and CellRank, on a tree": FORWARD.format(
        "course.obs['true_pseudotime']", "kernel.transition_matrix", 0.6
    ),
    "Dynamo": "original = ad.read_h5ad('velocity.h5ad').obsm['velocity_pca']\n"
    "assert (vel.obsm['velocity_pca'] != original).any()\n"
    "assert ((vel.obsm['velocity_pca'] * original)[:, :2].sum(axis=1) > 0).mean() > 0.8\n",
}
requires_peers = pytest.mark.skipif(
    "STORM_JAX_PEERS" not in os.environ, reason="STORM_JAX_PEERS is not set"
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The directory of the manual's files, and its variables. The genes get symbols."""
    output_directory, scope = tmp_path_factory.mktemp("hand-over"), {}
    symbols = "adata.var['gene_name'] = adata.var_names.str.upper()\n"
    with chdir(output_directory):
        exec(CODE["Save the results"].replace("storm.tl.fit", symbols + "storm.tl.fit"), scope)
    return output_directory, scope


def run_in_peers(program, output_directory):
    environment = os.environ | {"MPLBACKEND": "Agg"}
    command = [os.environ["STORM_JAX_PEERS"], "-c", program]
    result = subprocess.run(
        command, cwd=output_directory, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_every_section_of_the_page_is_checked():
    assert set(CODE) == {"Save the results", *CHECKS}
    assert PAGE.count("```python") == len(CODE)


def test_scvelos_phase_portrait_gives_our_velocity(saved):
    vel = storm.read(saved[0] / "velocity.h5ad")
    scvelo_velocity = vel.layers["Mu"] - vel.var["velocity_gamma"].to_numpy() * vel.layers["Ms"]
    assert (
        abs(scvelo_velocity - vel.layers["velocity"]).max()
        < 1e-3 * abs(vel.layers["velocity"]).max()
    )


@requires_peers
@pytest.mark.parametrize("section", CHECKS)
def test_the_next_tool_sees_cells_move_forward(saved, section):
    run_in_peers(CODE[section] + CHECKS[section], saved[0])


@requires_peers
def test_velocity_opens_there_even_if_anndata_wrote_it(saved):
    output_directory, scope = saved
    scope["vel"].write_h5ad(output_directory / "plain.h5ad")
    program = (
        "import anndata; assert anndata.read_h5ad('plain.h5ad').var['gene_name'].notna().any()"
    )
    run_in_peers(program, output_directory)
