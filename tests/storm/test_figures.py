"""Figures draw the fitted values, escape user text, and fail without leaving a figure open."""

import warnings
from typing import NamedTuple

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import storm_jax as storm
from storm_jax.plotting.formatting import format_p_value

GENE = r"$\nonsense$"
"""A name that raises an error if matplotlib parses it as mathtext."""


class Results(NamedTuple):
    adata: ad.AnnData
    vel: ad.AnnData


def plot_enrichment(data, **options):
    table = storm.tl.enrich(data.adata, {GENE: data.adata.var_names[:20]})
    return storm.pl.enrichment(table, **options)


def plot_phase_durations(data, **options):
    table = storm.tl.phase_durations(data.vel, order="cycle_position", phase="phase", step=0.1)
    return storm.pl.phase_durations(table, **options)


FIGURES = {
    "gene_fit": lambda data, **options: storm.pl.gene_fit(data.adata, GENE, **options),
    "spliced gene_fit": lambda data, **options: storm.pl.gene_fit(
        data.adata, GENE, key="other", **options
    ),
    "loss_landscape": lambda data, **options: storm.pl.loss_landscape(data.adata, GENE, **options),
    "new_counts": lambda data, **options: storm.pl.new_counts(
        data.adata, GENE, duration="duration", **options
    ),
    "totals": lambda data, **options: storm.pl.totals(
        data.adata, GENE, duration="duration", **options
    ),
    "robustness": lambda data, **options: storm.pl.robustness(data.adata, **options),
    "compare_fits": lambda data, **options: storm.pl.compare_fits(
        data.adata, ("storm", "other"), **options
    ),
    "heatmap": lambda data, **options: storm.pl.heatmap(
        data.vel, order="cycle_position", genes=GENE, **options
    ),
    "gene_on_embedding": lambda data, **options: storm.pl.gene_on_embedding(
        data.vel, GENE, **options
    ),
    "phase_portrait": lambda data, **options: storm.pl.phase_portrait(
        data.vel, GENE, color="phase", **options
    ),
    "enrichment": plot_enrichment,
    "phase_durations": plot_phase_durations,
}


@pytest.fixture(scope="module")
def results():
    adata = storm.datasets.simulate(
        "cell_cycle", n_cells=900, n_genes=60, depth=1500, splicing=True
    )
    adata.var_names = [GENE if name == "gene1" else name for name in adata.var_names]
    adata.obs["phase"] = adata.obs["phase"].cat.rename_categories({"S": GENE})
    options = {"duration": "duration", "method": "steady_state"}
    storm.tl.fit(adata, **options)
    storm.tl.fit(adata, model="splicing", key_added="other", **options)
    return Results(adata, storm.tl.velocity(adata))


@pytest.fixture(scope="module", params=["h5ad", pytest.param("zarr", marks=pytest.mark.slow)])
def reloaded_results(request, results, tmp_path_factory):
    """The results after writing, reading, subsetting and reordering."""

    def write_and_read(adata):
        path = tmp_path_factory.mktemp("figures") / f"data.{request.param}"
        with warnings.catch_warnings(), ad.settings.override(allow_write_nullable_strings=True):
            warnings.simplefilter("ignore")  # anndata warns about future default formats.
            getattr(adata, f"write_{request.param}")(path)
            return getattr(ad, f"read_{request.param}")(path)[:100:-1, 40::-1]

    return Results(*map(write_and_read, results))


@pytest.mark.parametrize("name", FIGURES)
def test_figure_uses_passed_axes_after_round_trip(reloaded_results, name):
    figure, ax = plt.subplots()
    assert FIGURES[name](reloaded_results, ax=ax) is ax
    figure.canvas.draw()
    assert ax.has_data()
    assert ax.get_xlabel()
    assert plt.get_fignums() == [figure.number]


def test_gene_fit_plots_means_and_fitted_curve(results):
    adata = results.adata[::-1, ::-1]
    ax = storm.pl.gene_fit(adata, GENE)
    gene = adata[:, GENE]
    cells = gene.obs.assign(new=(gene.layers["ul"] + gene.layers["sl"]).toarray()[:, 0])
    sums = cells.groupby("duration")[["new", "storm_size_factor"]].sum()
    np.testing.assert_allclose(
        ax.containers[0][0].get_ydata().astype(float), sums["new"] / sums["storm_size_factor"]
    )
    hours, curve = ax.lines[0].get_data()
    alpha, gamma = gene.var[["storm_alpha", "storm_gamma"]].iloc[0]
    np.testing.assert_allclose(curve, alpha * -np.expm1(-gamma * hours) / gamma, rtol=0.03)


def test_new_counts_plots_histogram_and_p_value(results):
    ax = storm.pl.new_counts(results.adata, GENE, duration="duration", at=1)
    gene = results.adata[results.adata.obs["duration"] == 1, GENE]
    new = (gene.layers["ul"] + gene.layers["sl"]).toarray().ravel().astype(int)
    heights = [bar.get_height() for bar in ax.patches]
    np.testing.assert_array_equal(
        heights, np.bincount(new.clip(max=len(heights) - 1), minlength=len(heights))
    )
    assert [line.get_ydata().sum() for line in ax.lines] == pytest.approx([len(new)] * 3)
    table = storm.tl.count_test(results.adata, duration="duration", genes=GENE).set_index(
        "duration"
    )
    assert ax.lines[0].get_label() == f"Baseline, {format_p_value(table['p_value'][1.0])}"


def test_heatmap_rows_follow_true_velocity(results):
    vel = results.vel[:, results.adata.var["true_changing"][results.vel.var_names]][:, :30].copy()
    true_velocity = results.adata.to_df("true_velocity")
    column = (vel.obs["cycle_position"].rank(method="min") - 1) * 100 // vel.n_obs
    expected = true_velocity.groupby(column).mean()

    def compute_median_correlation(order):
        ax = storm.pl.heatmap(vel, order=order, layer="velocity")
        genes = [label.get_text().replace("\\$", "$") for label in ax.get_yticklabels()]
        image = np.asarray(ax.images[0].get_array())
        assert (np.diff(image.argmax(axis=1)) >= 0).all()
        return np.median(stats.pearsonr(image, expected[genes].T, axis=1).statistic)

    vel.obs["shuffled"] = np.random.default_rng(0).permutation(vel.n_obs)
    assert compute_median_correlation("cycle_position") > 0.8
    assert abs(compute_median_correlation("shuffled")) < 0.3


def test_half_lives_histogram_counts_every_fitted_gene(results):
    selected, other = storm.pl.half_lives(results.adata).containers
    is_selected = results.adata.var["storm_selected"]
    assert (sum(selected.datavalues), sum(other.datavalues)) == (
        sum(is_selected),
        sum(~is_selected),
    )


def test_compare_fits_plots_both_columns(results):
    ax = storm.pl.compare_fits(results.adata, ("storm", "other"), column=("gamma", "beta"))
    expected = results.adata.var[["storm_gamma", "other_beta"]]
    np.testing.assert_allclose(ax.collections[0].get_offsets(), expected)


def test_phase_portrait_supports_spliced_velocity(results):
    vel = storm.tl.velocity(results.adata, key="other", kind="spliced")
    assert storm.pl.phase_portrait(vel, GENE).get_xlabel().startswith("Spliced")


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda data: storm.pl.gene_fit(data.adata, "absent"), "not there: 'absent'"),
        (lambda data: storm.pl.new_counts(data.adata, GENE, duration="duration", at=7), "at="),
        (lambda data: storm.pl.compare_fits(data.adata, ("storm", "other"), column="beta"), "beta"),
        (lambda data: storm.pl.heatmap(data.vel, order="cycle_position", layer="beta"), "beta"),
        (lambda data: storm.pl.gene_on_embedding(data.adata, GENE), "storm.tl.velocity"),
        (lambda data: storm.pl.streamlines(data.adata), "and pass vel"),
        (lambda data: storm.pl.streamlines(data.vel, color="absent"), "only the selected genes"),
        (lambda data: storm.pl.phase_portrait(data.vel, "absent"), "only the selected genes"),
        (lambda data: storm.pl.enrichment(data.adata.var), "storm.tl.enrich"),
    ],
)
def test_invalid_arguments_leave_no_open_figure(results, draw, message):
    with pytest.raises(storm.InputError, match=message):
        draw(results)
    assert not plt.get_fignums()
