"""The gene tests, on curves that the model did not generate and a tree from the same cells."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import cshmm_jax as cshmm
from cshmm_jax.analysis.cross_fitting import CellSample
from cshmm_jax.analysis.regression import Regression
from cshmm_jax.model.splines import find_crossing
from cshmm_jax.model.tree import Trajectory

GENE_COUNTS = {"shared": 100, "first": 50, "second": 50, "late": 20, "pulse": 20, "primed": 20}
KIND = np.repeat([*GENE_COUNTS, "constant"], [*GENE_COUNTS.values(), 340])
BRANCH = np.repeat([0, 1, 2], [200, 150, 150])


def simulate_fork(priming):
    """The second branch holds the older cells. "late" genes leave it at an age of 1.5."""
    rng = np.random.default_rng(0)
    age = np.r_[rng.random(200), 1 + rng.beta(1, 1.8, 150), 1 + rng.beta(1.8, 1, 150)][:, None]
    on_first, on_second = BRANCH[:, None] == 1, BRANCH[:, None] == 2
    bias = np.select([on_first, on_second], [1, -1], priming * rng.uniform(-1, 1, age.shape))
    curves = {
        "shared": 2 * np.tanh((age - rng.uniform(0, 2, 600)) / 0.4) * rng.choice([-1, 1], 600),
        "first": 4 * (age - 1) * on_first,
        "second": 4 * (age - 1) * on_second,
        "late": 10 * (age - 1.5).clip(0) * on_first,
        "pulse": 4 * np.exp(-(((age - 0.6) / 0.15) ** 2)),
        "primed": 1.5 * bias,
    }
    values = rng.normal(6, 1, (500, 600))
    values += sum(curve * (name == KIND) for name, curve in curves.items())
    adata = ad.AnnData(values.astype(np.float32))
    adata.obs = adata.obs.assign(age=age[:, 0], time=np.minimum(BRANCH, 1))
    return adata


def fit_fork(adata, **options):
    cshmm.tl.fit(adata, init=cshmm.Tree([-1, 0, 0], BRANCH), search=False, **options)
    return adata


def sort_by_gene(table):
    return table.set_index(table["gene"].astype(int)).sort_index()


def compute_call_rates(table, column="q_value"):
    return (sort_by_gene(table)[column] < 0.05).groupby(KIND).mean()


def convert_to_age(adata, pseudotime):
    obs = adata.obs[adata.obs["cshmm_path"] != 2]
    return np.interp(pseudotime, np.sort(obs["cshmm_pseudotime"]), np.sort(obs["age"]))


@pytest.fixture(scope="module")
def fork():
    return fit_fork(simulate_fork(priming=1))


@pytest.fixture(scope="module")
def route(fork):
    return cshmm.tl.route_genes(fork, 1)


@pytest.fixture(scope="module")
def branch(fork):
    return cshmm.tl.branch_genes(fork, 1, 2)


def test_route_genes_finds_pulses_with_their_size_and_timing(fork, route):
    pulses = sort_by_gene(route)[KIND == "pulse"]
    assert (pulses["q_value"] < 1e-6).all()
    assert (pulses["end_q_value"] > 0.05).mean() >= 0.9
    assert pulses["amplitude"].median() == pytest.approx(4, abs=0.7)
    assert convert_to_age(fork, pulses["peak"].median()) == pytest.approx(0.6, abs=0.06)
    assert convert_to_age(fork, pulses["onset"].median()) == pytest.approx(0.41, abs=0.08)
    assert compute_call_rates(route, "end_q_value")["first"] == 1


def test_constant_genes_have_uniform_p_values(route, branch):
    for table in map(sort_by_gene, (route, branch)):
        for column in table.columns[table.columns.str.endswith("p_value")]:
            assert stats.kstest(table.loc[KIND == "constant", column], "uniform").statistic < 0.1


def test_order_learnt_from_noise_gives_no_genes():
    """The cells are ordered by the first principal component of pure noise, as a fit would do."""
    values = np.random.default_rng(0).normal(size=(600, 500)).astype(np.float32)
    component = np.linalg.svd(values - values.mean(axis=1, keepdims=True)).Vh[0].astype(float)
    trajectory = Trajectory(np.array([-1]), np.zeros(500, int), component).rank_cells()
    sample = CellSample(values, np.zeros((500, 0)), np.zeros((600, 0)), np.e, trajectory, [])
    naive_p_values = stats.pearsonr(values, trajectory.t, axis=1).pvalue
    p_values = [
        stats.pearsonr(values[fold.columns], fold.trajectory.t, axis=1).pvalue
        for fold in sample.add_folds(np.arange(600), np.ones(600), hold_paths=False).folds
    ]
    assert np.mean(naive_p_values < 0.05) > 0.25
    assert np.mean(np.concatenate(p_values) < 0.05) < 0.12


def test_branch_genes_ignores_unequal_maturity(branch):
    rates, table = compute_call_rates(branch), sort_by_gene(branch)
    assert table.loc[KIND == "shared", "difference"].abs().max() > 0.8
    assert rates["shared"] <= 0.05
    assert rates[["first", "second", "late", "primed"]].min() == 1
    assert (table.loc[KIND == "first", "peak_difference"] > 1).all()
    assert (table.loc[KIND == "second", "peak_difference"] < -1).all()


def test_branch_genes_separates_early_from_late_differences(branch):
    early_rates = compute_call_rates(branch, "early_q_value")
    assert early_rates["primed"] == 1
    assert early_rates["late"] <= 0.1
    onsets = sort_by_gene(branch)["onset"].groupby(KIND).median()
    assert onsets["primed"] + 0.2 < onsets["late"]


@pytest.mark.slow
def test_gene_tests_allow_for_a_batch_that_is_confounded_with_a_branch():
    adata, rng = simulate_fork(priming=1), np.random.default_rng(1)
    adata.obs["batch"] = rng.random(500) < np.array([0.5, 0.85, 0.15])[BRANCH]
    adata.X += np.outer(adata.obs["batch"], rng.normal(0, 1, 600)).astype(np.float32)
    fit_fork(adata, batch="batch")
    for table in (cshmm.tl.route_genes(adata, 1), cshmm.tl.branch_genes(adata, 1)):
        assert compute_call_rates(table, "p_value")["constant"] < 0.09
        assert compute_call_rates(table)["first"] > 0.95


def test_shift_from_normalisation_is_not_a_change(fork):
    shifted = fork.copy()
    shifted.X -= 0.4 * shifted.obs[["age"]].to_numpy(np.float32)
    table = cshmm.tl.route_genes(shifted, 1)
    assert sort_by_gene(table).loc[KIND == "constant", "correlation"].mean() < -0.15
    assert compute_call_rates(table, "p_value")["constant"] < 0.09


def test_rarely_detected_and_constant_genes_are_not_called(fork):
    rng = np.random.default_rng(0)
    rare = (rng.random((500, 1000)) < 0.01) * rng.uniform(1, 3, (500, 1000))
    rare[:, 0] = 0.1
    adata = ad.AnnData(sparse.csr_matrix(np.hstack([fork.X, rare], dtype=np.float32)), fork.obs)
    adata.uns = fork.uns
    if "cshmm_effects" in fork.varm:
        adata.obsm = fork.obsm
        adata.varm["cshmm_effects"] = np.pad(fork.varm["cshmm_effects"], ((0, 1000), (0, 0)))
    for table in (cshmm.tl.route_genes(adata, 1), cshmm.tl.branch_genes(adata, 1)):
        p_values = sort_by_gene(table)["p_value"].iloc[600:]
        assert np.isnan(p_values.iloc[0])
        assert (p_values < 0.05).mean() < 0.06
        assert p_values.min() > 1e-4


def test_results_do_not_depend_on_the_order_of_cells_and_genes(fork, branch):
    actual = cshmm.tl.branch_genes(fork[::-1, ::-1], 1, 2)
    columns = ["p_value", "early_difference"]
    np.testing.assert_allclose(
        sort_by_gene(actual)[columns], sort_by_gene(branch)[columns], atol=0.01
    )


def test_get_gene_curves_recovers_the_simulated_curves(fork, route):
    curves = cshmm.tl.get_gene_curves(fork, 1)
    assert curves.columns.equals(fork.var_names)
    age = convert_to_age(fork, curves.index)
    expected = 6 + 4 * np.exp(-(((age - 0.6) / 0.15) ** 2))
    assert np.abs(curves.loc[:, KIND == "pulse"].mean(axis=1) - expected).mean() < 0.25
    assert curves.loc[:, KIND == "constant"].std().median() < 0.05
    np.testing.assert_allclose(curves.idxmax(), sort_by_gene(route)["peak"])


def test_find_gene_modules_groups_by_shape_and_tests_gene_sets(fork):
    gene_sets = {name: list(fork.var_names[name == KIND]) for name in ("pulse", "constant")}
    modules = cshmm.tl.find_gene_modules(fork, 1, gene_sets=gene_sets)
    kind = KIND[modules["gene"].astype(int)]
    (number,) = modules.loc[kind == "pulse", "module"].unique()
    members = modules["module"] == number
    assert np.mean(kind[members] == "pulse") > 0.75
    assert set(modules.loc[members, "gene_set"]) == {"pulse"}
    assert modules.loc[members, "gene_set_q_value"].max() < 1e-10
    peaks = modules.groupby("module")["peak"].median()
    assert peaks.iloc[0] < peaks[number] < peaks.iloc[-1]


def test_rank_fate_genes_finds_primed_genes_only(fork):
    table = cshmm.tl.rank_fate_genes(fork, 1)
    assert set(KIND[table["gene"][:20].astype(int)]) == {"primed"}
    assert compute_call_rates(table).drop("primed").max() <= 0.05
    assert set(KIND[cshmm.tl.rank_fate_genes(fork, 2)["gene"][-20:].astype(int)]) == {"primed"}


def test_rank_fate_genes_finds_nothing_without_priming():
    table = cshmm.tl.rank_fate_genes(fit_fork(simulate_fork(priming=0)), 1)
    assert (table["q_value"] < 0.05).sum() <= 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: cshmm.tl.rank_fate_genes(fit, 0), "below a fork"),
        (lambda fit: cshmm.tl.route_genes(fit, 1, max_cells=0), "max_cells"),
        (lambda fit: cshmm.tl.get_gene_curves(fit, 1, n_points=1), "n_points"),
        (lambda fit: cshmm.tl.find_gene_modules(fit, 1, n_modules=0), "n_modules"),
        (lambda fit: cshmm.tl.route_genes(fit[:, :3], 1), "5 or more of the modelled genes"),
        (lambda fit: cshmm.tl.route_genes(fit[:3], 1), "5 cells or more"),
        (lambda fit: cshmm.tl.route_genes(fit[fit.obs["cshmm_path"] != 0], 0), "5 cells or more"),
        (lambda fit: cshmm.pl.gene_modules(fit, 1, pd.DataFrame()), "0 rows"),
    ],
)
def test_gene_tools_reject_invalid_arguments(fork, call, message):
    with pytest.raises(cshmm.InputError, match=message):
        call(fork)


def test_regression_matches_least_squares_and_the_t_test():
    rng = np.random.default_rng(0)
    predictor, values = rng.normal(size=500), rng.normal(size=(50, 500))
    values -= values.mean(axis=1, keepdims=True)
    trajectory = Trajectory(np.array([-1]), np.zeros(500, int), rng.random(500))
    sample = CellSample(values, np.zeros((500, 0)), np.zeros((50, 0)), np.e, trajectory, [])
    design = np.column_stack([np.ones(500), predictor])
    regression = Regression(np.arange(500), design, np.zeros(2, dtype=bool))
    fit = regression.fit_genes(sample, np.arange(50), [np.array([[0.0, 1.0]])])
    expected = [stats.linregress(predictor, row) for row in values]
    np.testing.assert_allclose(fit.coefficients[1], [x.slope for x in expected], atol=1e-5)
    np.testing.assert_allclose(fit.tests[0].p_value, [x.pvalue for x in expected], atol=0.06)


def test_find_crossing_times_the_largest_rise():
    curves = np.array([[0, 1, 0, 0, 4, 3], [5, 1, 2, 3, 0, 0]], dtype=float).T
    np.testing.assert_allclose(find_crossing(np.arange(6.0), curves, 0.25), [3.25, 1.5])


@pytest.mark.slow
def test_fit_without_a_trajectory_has_no_genes():
    adata = ad.AnnData(np.random.default_rng(0).normal(6, 1, (500, 600)).astype(np.float32))
    adata.obs["time"] = np.arange(500) % 3
    cshmm.tl.fit(adata)
    assert not (cshmm.tl.route_genes(adata, 0)["q_value"] < 0.05).any()
    assert cshmm.tl.find_gene_modules(adata, 0, gene_sets={"set": ["1"]}).empty
