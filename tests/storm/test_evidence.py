"""Evidence of motion and of varying decay, against simulations with and without either."""

import anndata as ad
import numpy as np
import pytest
from matplotlib.colors import to_hex
from numpy.testing import assert_allclose
from storm_evidence import (
    STEADY_CASES,
    redraw_labels,
    score_decay,
    simulate_steady_cells,
    summarize_motion,
)

import storm_jax as storm

SHAPE = (1500, 300)


def compute_velocity(adata, **options):
    storm.tl.fit(adata, duration=2, **options)
    return storm.tl.velocity(adata)


def get_legend_text(ax):
    ax.figure.canvas.draw()
    return " ".join(text.get_text() for legend in ax.artists for text in legend.get_texts())


@pytest.fixture(scope="module")
def cycle():
    adata = storm.datasets.simulate_decay("cycle", n_cells=SHAPE[0], n_genes=SHAPE[1])
    return adata, compute_velocity(adata, method="steady_state")


@pytest.mark.parametrize("case", STEADY_CASES)
def test_steady_cells_have_no_evidence_and_no_speed(case, caplog):
    adata = simulate_steady_cells(**STEADY_CASES[case], shape=SHAPE)
    vel = compute_velocity(adata, method="steady_state")
    motion = summarize_motion(vel)
    assert motion["moving cells"] <= 0.05
    assert motion["speed / turnover"] < 0.03
    is_detected = vel.var["decay_q_value"] < 0.05
    assert is_detected[~vel.var["has_varying_decay"]].mean() < 0.02
    assert is_detected.sum() >= 0.7 * vel.var["has_varying_decay"].sum()
    expected = STEADY_CASES[case].get("ambient_fraction", 0)
    assert vel.uns["velocity_evidence"]["ambient_fraction"] == pytest.approx(expected, abs=0.03)
    assert "show no motion" in caplog.text


def test_evidence_vanishes_with_redrawn_labels_and_so_do_the_streamlines(cycle):
    adata, vel = cycle
    assert summarize_motion(vel)["moving cells"] > 0.9
    assert len(storm.pl.streamlines(vel).patches) > 10

    redrawn = compute_velocity(redraw_labels(adata), method="steady_state")
    assert (redrawn.obs["velocity_source"] == "none").all()
    assert storm.tl.rank_decay_genes(redrawn).empty
    ax = storm.pl.streamlines(redrawn)
    assert not ax.patches
    assert "No evidence of motion" in get_legend_text(ax)
    assert storm.pl.streamlines(redrawn, max_q_value=1).patches


def test_varying_decay_is_detected_and_estimated(cycle):
    adata, vel = cycle
    scores = score_decay(adata, vel)
    assert scores["called: decay"] > 0.7
    assert max(scores["called: transcription"], scores["called: none"]) <= 0.04
    assert scores["gamma: median error"] < 0.18
    assert scores["velocity correlation"] > 0.6

    layers, is_constant = vel.layers, (vel.var["decay_q_value"] >= 0.05).to_numpy()
    assert_allclose(layers["velocity"], layers["alpha"] - layers["gamma"] * layers["Ms"], atol=1e-4)
    assert_allclose(
        layers["gamma"][:, is_constant] / vel.var["storm_gamma"][is_constant].to_numpy(),
        1,
        rtol=1e-6,
    )


def test_ranked_decay_genes_have_their_fold_change_and_figure(cycle):
    adata, vel = cycle
    table = storm.tl.rank_decay_genes(vel)
    assert table["q_value"].is_monotonic_increasing
    assert (adata.var["true_regulation"][table["gene"][:20]] == "decay").all()
    assert table["gamma_fold_change"][:20].median() == pytest.approx(3, rel=0.25)
    assert table["decay_share"][:20].median() > 0.7

    transcription, decay, _ = storm.pl.gene_rates(vel, table["gene"][0], order="true_time").lines
    order = adata.obs["true_time"].argsort().to_numpy()
    truth = adata[order, table["gene"][0]].layers["true_gamma"][:, 0]
    expected = np.interp(
        decay.get_xdata(), adata.obs["true_time"].iloc[order], truth / truth.mean()
    )
    assert_allclose(decay.get_ydata(), expected, rtol=0.25)
    assert np.ptp(transcription.get_ydata()) < 0.5 * np.ptp(expected)
    with pytest.raises(storm.InputError, match="method='field'"):
        storm.tl.rank_decay_genes(ad.AnnData(layers=dict(vel.layers)))


def test_poorly_fitted_genes_change_no_other_gene(cycle):
    adata = cycle[0].copy()
    poor_genes = adata.var_names[adata.var["true_regulation"] == "none"][:10]
    adata.var.loc[poor_genes, "storm_selected"] = False
    adata.var.loc[poor_genes, "storm_gamma"] = np.resize([1e-4, 50], 10)
    expected = storm.tl.velocity(adata)
    vel = storm.tl.velocity(adata, genes=adata.var_names)[:, expected.var_names]
    assert_allclose(vel.layers["velocity"], expected.layers["velocity"], atol=1e-3)
    assert_allclose(vel.obs["velocity_q_value"], expected.obs["velocity_q_value"], rtol=1e-3)


@pytest.mark.parametrize("basis", ["pca", "ring"])
def test_legend_gives_the_true_speed_on_any_embedding(cycle, basis):
    vel = cycle[1].copy()
    angle = 2 * np.pi * vel.obs["true_time"].to_numpy() / 21
    noise = np.random.default_rng(0).normal(0, 0.02, (vel.n_obs, 2))
    vel.obsm["X_ring"] = 7 * (np.c_[np.cos(angle), np.sin(angle)] + noise)
    ax = storm.pl.streamlines(vel, basis=basis)
    position = vel.obsm[f"X_{basis}"][:, :2]
    speed = 2 * np.pi * np.median(np.linalg.norm(position - position.mean(axis=0), axis=1)) / 21
    percentage = float(get_legend_text(ax).partition("%")[0])
    assert percentage == pytest.approx(100 * speed / np.ptp(ax.get_xlim()), rel=0.25)


@pytest.mark.slow
def test_direction_from_harvest_times_is_stated_and_drawn_distinctly(simulated):
    adata = simulated("time_course", n_cells=SHAPE[0], n_genes=SHAPE[1], depth=2300)
    results = []
    for data in (adata, redraw_labels(adata)):
        storm.tl.fit(data, duration="duration", time="time")
        vel = storm.tl.velocity(data)
        assert (vel.obs["velocity_source"][vel.obs["time"] > 0] == "harvest times").all()
        results.append(vel.uns["velocity_evidence"] | summarize_motion(vel))
    measured, redrawn = results
    assert measured["label_agreement"] > 0.5
    assert abs(redrawn["label_agreement"]) < 0.2
    assert measured["moving cells"] > 0.6
    assert redrawn["moving cells"] <= 0.05
    ax = storm.pl.streamlines(vel)
    assert "Direction from the harvest times" in get_legend_text(ax)
    assert {to_hex(arrow.get_edgecolor()) for arrow in ax.patches} == {"#6a1b9a"}

    adata.obs["reversed"] = 8 - adata.obs["time"]
    storm.tl.fit(adata, duration="duration", time="reversed")
    with pytest.raises(storm.InputError, match="labels show the opposite direction"):
        storm.tl.velocity(adata)


@pytest.mark.slow
def test_an_order_of_noise_gives_no_velocity():
    adata = redraw_labels(simulate_steady_cells("one state", dispersion=0.3, shape=SHAPE))
    vel = compute_velocity(adata, trajectory="order")
    assert vel.uns["velocity_evidence"]["direction_source"] == "labels"
    assert summarize_motion(vel)["moving cells"] <= 0.05
    assert summarize_motion(vel)["speed / turnover"] < 0.05


@pytest.mark.slow
def test_varying_decay_biases_neither_the_hours_nor_the_field():
    adata = storm.datasets.simulate_decay(seed=1)
    for options in ({}, {"trajectory": "true_time"}):
        vel = compute_velocity(adata, size_factor="true_size_factor", **options)
        scores = score_decay(adata, vel)
        assert scores["called: decay"] >= 0.8
        assert scores["called: transcription"] <= 0.06
        assert scores["gamma: median error"] < 0.15
        assert scores["velocity correlation"] > 0.6
    slope = np.polyfit(adata.obs["true_time"], adata.obs["storm_hours"], 1)[0]
    assert slope == pytest.approx(1, abs=0.15)
