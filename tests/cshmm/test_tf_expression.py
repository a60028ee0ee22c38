"""TFs that are called by their own expression, by their targets, or by both."""

import numpy as np
import pandas as pd
import pytest

import cshmm_jax as cshmm
from cshmm_jax.model.tree import Trajectory
from cshmm_jax.regulators.expression import find_expression_changes
from cshmm_jax.regulators.network import Network


def draw_step(t, midpoint):
    return 2 + 2 * np.tanh((t - midpoint) / 0.08)


def fit_true_tree(adata, targets, **options):
    tree = cshmm.Tree([-1, 0, 0], adata.obs["true_path"].to_numpy(int))
    cshmm.tl.fit(adata, targets=targets, init=tree, search=False, **options)
    return adata.uns["cshmm"]["tfs"]


@pytest.fixture(scope="module")
def transcriptome(_simulated):
    """Every TF has a gene but "Absent", which has the targets of an active TF in part.

    "Early" and "Late" rise on path 1, and "Late" has no target in the data. The gene of the first
    active TF follows its activity, and those of the others are constant.
    """
    adata, targets = _simulated[0].copy(), _simulated[1].copy()
    active = adata.uns["true_tfs"].iloc[0]
    inactive = np.setdiff1d(targets["source"], adata.uns["true_tfs"]["tf"])[0]
    targets["source"] = targets["source"].replace({inactive: "Early"})
    shared = targets[targets["source"] == active["tf"]].head(25).assign(source="Absent")
    extra = pd.DataFrame({"source": ["Absent", "Late"], "target": ["Gene0", "X"], "weight": 1.0})
    targets = pd.concat([targets, shared, extra])

    names = np.setdiff1d(targets["source"], "Absent")
    columns = np.flatnonzero(~adata.var_names.isin(targets["target"]))[: len(names)]
    adata.var_names = adata.var.rename(
        dict(zip(adata.var_names[columns], names, strict=True))
    ).index
    path, t = adata.obs["true_path"].to_numpy(int), adata.obs["true_t"].to_numpy()
    curves = pd.DataFrame(0.0, adata.obs_names, names)
    curves["Early"], curves["Late"] = (draw_step(t, x) * (path == 1) for x in (0.3, 0.6))
    curves[active["tf"]] = active["direction"] * draw_step(t, 0.4) * (path == active["path"])
    adata.X[:, columns] = np.random.default_rng(0).normal(8 + curves, 1)
    fit_true_tree(adata, targets)
    return adata, targets


def test_evidence_names_what_supports_each_call(transcriptome):
    adata, _ = transcriptome
    first, *others = adata.uns["true_tfs"]["tf"]
    expected = {first: "both", "Early": "expression", "Late": "expression"}
    tfs = adata.uns["cshmm"]["tfs"].set_index("tf")
    assert tfs.loc[tfs["evidence"] != "targets", "evidence"].to_dict() == expected
    assert (tfs.loc[others, "evidence"] == "targets").all()
    assert tfs.loc["Late", ["path", "direction", "n_targets"]].tolist() == [1, 1, 0]
    assert tfs["measured"].all()


def test_expression_onsets_order_the_tfs(transcriptome):
    adata, _ = transcriptome
    onsets = adata.uns["cshmm"]["tfs"].set_index("tf")["onset"]
    np.testing.assert_allclose(onsets[["Early", "Late"]], [0.3, 0.6], atol=0.1)
    pair = cshmm.tl.tf_pairs(adata).set_index(["first", "second"]).loc["Early", "Late"]
    assert pair["ordered"]
    assert pair["first_evidence"] == "expression"


def test_branch_tfs_uses_both_kinds_of_evidence(transcriptome):
    table = cshmm.tl.branch_tfs(transcriptome[0], 1).set_index("tf")
    assert table.loc["Early", "evidence"] == "expression"
    assert table.loc[["Early", "Late"], "score"].min() > 2
    assert "Absent" not in table.index
    assert (table["evidence"] == "none").sum() >= 13


def test_figures_draw_tfs_without_targets(transcriptome):
    ax = cshmm.pl.tf_heatmap(transcriptome[0], 1)
    row = [label.get_text() for label in ax.get_yticklabels()].index("Late ↑ (RNA)")
    assert np.diff(ax.images[0].get_array()[row, [0, -1]]) > 0.7
    assert "Late" not in [panel.get_title() for panel in cshmm.pl.tf_activity(transcriptome[0])]


@pytest.mark.slow
def test_unmodelled_tfs_are_called_and_survive_a_refit(transcriptome):
    adata, targets = transcriptome[0].copy(), transcriptome[1]
    adata.var_names = adata.var.rename({"Late": "Trp63"}).index
    targets = targets.replace({"Late": "TP63"})
    tfs = fit_true_tree(adata, targets, genes=adata.var_names.drop("Trp63"))
    assert tfs.set_index("tf").loc["TP63", ["evidence", "measured"]].tolist() == [
        "expression",
        True,
    ]
    cshmm.tl.bootstrap(adata, n_resamples=1)
    assert adata.uns["cshmm"]["tfs"].set_index("tf").loc["TP63", "support"] == 1


def test_paper_rules_use_targets_alone(transcriptome):
    tfs = fit_true_tree(transcriptome[0].copy(), transcriptome[1], changed_genes="t-test")
    assert set(tfs["evidence"]) == {"targets"}


def test_unmeasured_tf_with_a_subset_of_targets_is_not_called(course, targets):
    active = course.uns["true_tfs"]["tf"][0]
    paralog = targets[targets["source"] == active].head(24).assign(source="Paralog")
    tfs = fit_true_tree(course, pd.concat([targets, paralog]))
    assert set(tfs["tf"]) & {active, "Paralog"} == {active}


@pytest.mark.parametrize(("measured_count", "expected"), [(2, True), (10, False)])
def test_absent_tf_is_a_candidate_only_outside_a_transcriptome(measured_count, expected):
    tfs = [*(f"TF{number}" for number in range(18)), "NFKB", "Absent"]
    edges = pd.DataFrame({"source": tfs, "target": "Gene", "weight": 1.0})
    genes = pd.Index(["Gene", "Rela", *tfs[:measured_count]])
    network = Network.match(edges, genes, genes)
    for version in (network, Network.match(network.to_edges(), genes, genes)):
        expressed = version.mark_expressed(np.ones((1, measured_count + 1), dtype=bool))[0]
        assert expressed[version.tfs.get_loc("Absent")] == expected
        assert expressed[version.tfs.get_loc("NFKB")]


def test_expression_intervals_cover_and_constant_genes_are_not_called():
    rng = np.random.default_rng(0)
    pseudotime, midpoints = rng.uniform(0, 2, 600), rng.uniform(0.4, 1.6, 200)
    expression = rng.normal(size=(600, 1200))
    expression[:, :200] += 1.5 * np.tanh((pseudotime[:, None] - midpoints) / 0.2)
    expression[:, 700:] = np.log1p(5 * rng.poisson(0.02, (600, 500)))
    names = pd.Index([f"TF{number:04}" for number in range(1200)])
    network = Network.match(
        pd.DataFrame({"source": names, "target": names, "weight": 1}), names, names
    )
    trajectory = Trajectory(np.array([-1, 0]), pseudotime.astype(int), pseudotime % 1)
    changes = find_expression_changes(
        expression, np.zeros((600, 0)), trajectory, np.ones(2, dtype=bool), network
    )
    rises = changes[(changes["tf"] < 200) & (changes["direction"] == 1)]
    assert len(rises) == 200
    assert len(changes) - len(rises) <= 10
    expected = midpoints[rises["tf"]] - rises["path"]
    assert expected.between(rises["onset_low"], rises["onset_high"]).mean() >= 0.9
