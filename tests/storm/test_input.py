"""Input gives the correct rates, or an error that names the cause and writes nothing."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import storm_jax as storm
from storm_jax.io.durations import read_durations
from storm_jax.io.validation import validate_counts


def transform_layers(adata, transform):
    for name in ("new", "total"):
        adata.layers[name] = transform(adata.layers[name].toarray())
    return adata


def assert_refused(adata, message, **options):
    before = adata.copy()
    with pytest.raises(storm.InputError, match=message):
        storm.tl.fit(adata, **{"duration": "duration"} | options)
    assert adata.var.equals(before.var)
    assert adata.obs.equals(before.obs)
    assert adata.uns.keys() == before.uns.keys()


@pytest.mark.parametrize(
    "seed", [0, 3, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))]
)
def test_order_unit_and_matrix_type_do_not_matter(simulated, rates, seed):
    rng = np.random.default_rng(seed)
    model = ["baseline", "splicing", "switching"][seed % 3]
    adata = simulated(splicing=model == "splicing", p_off=0.2 * (model == "switching"))
    expected = rates(adata.copy(), model=model)
    other = adata[rng.permutation(adata.n_obs), rng.permutation(adata.n_vars)].copy()
    for name in set(other.layers) - {None, "true_velocity"}:
        matrix_type = [
            np.ascontiguousarray,
            np.asfortranarray,
            sparse.csr_array,
            sparse.csc_matrix,
        ][rng.integers(4)]
        dtype = [np.uint16, np.int64, np.float32, np.float64][rng.integers(4)]
        other.layers[name] = matrix_type(other.layers[name].toarray().astype(dtype))
    unit, per_hour = [("min", 60), ("s", 3600)][seed % 2]
    other.obs["duration"] *= per_hour
    actual = rates(other, unit=unit, model=model)
    assert_allclose(actual.loc[expected.index], expected, rtol=1e-4, atol=1e-6)


def test_fitting_a_view_leaves_its_parent_unchanged(cells, rates):
    view = cells[:300]
    assert_allclose(rates(view), rates(cells[:300].copy()))
    assert "storm_gamma" not in cells.var
    assert "storm" not in cells.uns


def test_a_gene_subset_gets_the_same_rates(cells, rates):
    all_rates = rates(cells.copy())
    subset_rates = rates(cells, genes=["gene7", "gene3"])
    assert_allclose(subset_rates.dropna(), all_rates.loc[["gene3", "gene7"]], rtol=1e-6)
    assert (cells.var["storm_status"] == "not_fitted").sum() == cells.n_vars - 2


def test_fractional_counts_and_a_normalised_x_are_accepted(cells, rates):
    expected = rates(cells.copy(), method="steady_state")
    cells.X = np.log1p(cells.X)
    cells.uns["log1p"] = {}
    actual = rates(transform_layers(cells, lambda x: 0.37 * x), method="steady_state")
    assert_allclose(actual["storm_gamma"], expected["storm_gamma"], rtol=1e-5)


def test_arbitrary_fractions_are_not_detected_as_logarithms():
    for seed in range(30):
        total = np.random.default_rng(seed).uniform(1, 6, (40, 1))
        sums = validate_counts({"new": total / 2, "total": total}, {"new": "new", "total": "total"})
        assert_allclose(sums["total"], total[:, 0])


def test_unsorted_and_repeated_sparse_entries_add_up(cells, rates):
    expected, new = rates(cells.copy()), cells.layers["new"]
    halves = (np.repeat(new.data / 2, 2), np.repeat(new.indices, 2), 2 * new.indptr)
    cells.layers["new"] = sparse.csr_matrix(halves, shape=new.shape)
    assert_allclose(rates(cells), expected)
    assert cells.layers["new"].nnz == 2 * new.nnz


@pytest.mark.parametrize("matrix_type", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        (-1, "'new'.*negative"),
        (np.nan, "'new'.*NaN"),
        (np.inf, "'new'.*infinite"),
        (1e4, "'new'.*at most"),
    ],
)
def test_one_invalid_count_is_refused(cells, value, message, matrix_type):
    new = cells.layers["new"].toarray()
    new[-1, -1] = value
    cells.layers["new"] = matrix_type(new)
    assert_refused(cells, message)


def test_swapped_layers(cells):
    assert_refused(cells, "swapped", layers={"new": "total", "total": "new"})


@pytest.mark.parametrize("base", [np.e, 2, 10])
@pytest.mark.parametrize("normalised", [False, True])
def test_log_transformed_layers(cells, base, normalised):
    size = np.asarray(cells.X.sum(axis=1)) / 1e4 if normalised else 1
    assert_refused(
        transform_layers(cells, lambda x: np.log1p(x / size) / np.log(base)),
        "'new'.*log-transformed",
    )


def test_logs_of_fractional_counts(simulated):
    adata = simulated(depth=3000)
    weights = np.random.default_rng(0).uniform(0.8, 1.2, adata.shape)
    storm.tl.fit(
        transform_layers(adata.copy(), lambda x: x * weights),
        duration="duration",
        method="steady_state",
    )
    assert_refused(
        transform_layers(adata, lambda x: np.log1p(x * weights)), "'total'.*log-transformed"
    )


def test_labeled_cells_of_duration_zero_are_refused(simulated):
    adata = simulated(durations=(2.0,))
    adata.obs["sampled"] = np.resize([0, 2, 4], adata.n_obs)
    assert_refused(adata, "unlabeled controls.*labeling time", duration="sampled")


@pytest.mark.slow
def test_a_decreasing_fraction_explained_by_efficiency_or_groups_is_accepted(simulated):
    adata = simulated("stationary", durations=(2.0, 3.0))
    adata.obs["rho"] = np.where(adata.obs["duration"] == 2, 1, 0.5)
    adata.layers["new"] = adata.layers["new"].toarray() * adata.obs[["rho"]].to_numpy()
    assert_refused(adata, "falls")
    assert len(storm.tl.compare(adata, groupby="rho", duration="duration")) == adata.n_vars
    storm.tl.fit(adata, duration="duration", efficiency="rho")
    assert (adata.var["storm_gamma"] / adata.var["true_gamma"]).median() == pytest.approx(
        1, abs=0.05
    )


def test_separately_normalised_new_counts_are_refused(cells):
    new = cells.layers["new"].toarray()
    cells.layers["old"] = cells.layers.pop("total") - cells.layers["new"]
    cells.layers["new"] = 100 * new / new.sum(axis=1, keepdims=True).clip(1)
    assert_refused(cells, "'new'.*normalised")


@pytest.mark.parametrize(
    "convert",
    [
        lambda t: t.astype("category"),
        lambda t: t.astype(str),
        lambda t: t.astype("Float32"),
        lambda t: pd.to_timedelta(t, unit="h"),
        lambda t: t.map(lambda x: f"{60 * x:g}min" if x < 1 else f" {x:g} H").astype("category"),
    ],
)
def test_duration_formats_agree(cells, convert):
    cells.obs["text"] = convert(cells.obs["duration"])
    assert_allclose(read_durations(cells, "text", None), cells.obs["duration"])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1", "dmso"], r"'dmso'.*adata\[~adata.obs\['t'\].*isin"),
        ([1, np.nan], "notna"),
        ([1, -1], "'-1'"),
        (["0,5", "1"], "'0,5'"),
        ([True, False], "'True'"),
        ([15, 30], "unit='min'"),
        (["15min", "2"], "unit="),
        ([0, 0], "labeled cells"),
        (np.linspace(1, 2, 400), "at most 100"),
    ],
)
def test_invalid_durations(cells, values, message):
    cells.obs["t"] = np.resize(values, cells.n_obs)
    assert_refused(cells, message, duration="t")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"duration": "time"}, "column of obs.*'duration'"),
        ({"duration": None}, "column of obs or one"),
        ({"duration": 1, "method": "transient"}, "two durations.*steady_state"),
        ({"duration": 1, "model": "switching"}, "two durations.*model='baseline'"),
        ({"method": "chase"}, "rises"),
        ({"method": "two_stage"}, "method for model='baseline'"),
        ({"model": "switching", "method": "steady_state"}, "'transient'"),
        ({"model": "splicing"}, "ul, sl, uu, su"),
        ({"model": "Baseline"}, "'baseline'"),
        ({"unit": "days"}, "'min'"),
        ({"genes": ["Actb"]}, "'Actb'"),
        ({"genes": 5}, "var_names"),
        ({"background": np.zeros(400)}, "a number, a column"),
        ({"size_factor": "cell_type"}, "finite number"),
        ({"size_factor": 0}, "positive size factors"),
        ({"selected_share": 40}, "selected_share"),
        ({"key_added": "a/b"}, "key_added"),
        ({"layers": {"new": "labeled", "total": "total"}}, "'labeled'"),
        ({"layers": {"new": "new"}}, "size_factor="),
    ],
)
def test_invalid_options(cells, options, message):
    assert_refused(cells, message, **options)


def test_pulse_and_chase_mixed(cells):
    cells.obs["exp_type"] = np.resize(["Pulse", "Chase"], cells.n_obs)
    assert_refused(cells, "pulse_duration=.*pulse alone")
    assert_refused(cells[1::2].copy(), "method='chase'", duration=1)


def test_an_unrelated_uns_entry_is_not_overwritten(cells):
    cells.uns["storm"] = "notes"
    assert_refused(cells, "another key_added")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "method"),
    [
        *[
            (model, method)
            for model in ("baseline", "splicing")
            for method in ("past_state", "steady_state", "transient")
        ],
        ("switching", "transient"),
    ],
)
def test_degenerate_cells_and_genes_get_a_status(simulated, model, method):
    adata = simulated(splicing=True)
    for name in ("ul", "sl", "uu", "su"):
        counts = adata.layers[name].toarray()
        counts[:5], counts[5:60], counts[:, 0], counts[:, 4] = 0, counts[60], 0, 0
        counts[:, 1 if name[1] == "u" else 2] = 0  # Fully labeled, and never labeled.
        counts[:, 3] *= name[0] == "s"  # No introns.
        counts[70, 4] = name == "sl"
        adata.layers[name] = sparse.csr_matrix(counts)
    with pytest.warns(UserWarning, match="not unique"):
        adata = ad.AnnData(
            obs=adata.obs, var=pd.DataFrame(index=["duplicate"] * 60), layers=dict(adata.layers)
        )
    storm.tl.fit(adata, duration="duration", model=model, method=method)
    status = adata.var["storm_status"].to_numpy()
    assert status[0] == "no_counts"
    assert not adata.var["storm_selected"].iloc[[0, 2, 4]].any()
    assert status[2] != "ok" or adata.var["storm_gamma"].iloc[2] < 0.05
    assert method == "transient" or status[1] == "at_bound"
    assert "not_converged" not in status
    estimates = adata.var.filter(regex="alpha|beta|gamma|half_life|p_off")
    assert (np.isfinite(estimates).all(axis=1) == (status != "no_counts")).all()
    vel = storm.tl.velocity(adata, genes=status != "no_counts")
    assert all(np.isfinite(vel.layers[name]).all() for name in ("velocity", "Ms", "alpha"))


@pytest.mark.slow
def test_all_cells_identical(cells):
    identical = transform_layers(cells, lambda x: np.tile(x[0], (len(x), 1)))
    storm.tl.fit(identical, duration=1)
    vel = storm.tl.velocity(identical)
    assert np.abs(vel.layers["velocity"]).max() < 1e-3
    assert (vel.obsp["distances"].sum(axis=1) > 0).all()
    storm.pl.streamlines(vel)


@pytest.mark.slow
def test_a_refit_replaces_only_columns_of_the_same_key(simulated):
    adata = simulated(splicing=True)
    adata.var["storm_notes"] = "mine"
    storm.tl.fit(
        adata, duration="duration", model="splicing", method="steady_state", key_added="storm_b"
    )
    storm.tl.fit(adata, duration="duration", model="splicing", method="steady_state")
    storm.tl.fit(adata, duration="duration", method="steady_state")
    assert {"storm_notes", "storm_b_beta", "storm_gamma"} <= set(adata.var)
    assert not {"storm_beta", "storm_gamma_s_low"} & set(adata.var)
