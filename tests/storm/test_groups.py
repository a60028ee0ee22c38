"""Rates by group, and the calibration, estimates and input checks of `compare`."""

from dataclasses import replace

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats
from storm_comparison import Scenario, evaluate_scenario, score_table, simulate_comparison

import storm_jax as storm
from storm_jax.cli import main

BULK = Scenario(gene_count=500)
CHANGED = replace(BULK, changed_fraction=0.1)
CELLS = replace(CHANGED, cells_per_replicate=60, depth=300, noise_sd=0)
OPTIONS = BULK.options | {"steady": True}
CELL_OPTIONS = OPTIONS | {"method": "steady_state"}


def assert_calibrated(scores, min_found_percent=90):
    for rate in ("gamma", "alpha"):
        assert scores[f"{rate} false %"] < 2
        assert scores[f"{rate} cover %"] > 90
        assert scores[f"{rate} found %"] > min_found_percent
        assert abs(scores[f"{rate} bias"]) < 0.15


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"steady": True}, {"replicate": None}])
def test_two_replicates_give_few_false_calls(options):
    scores = evaluate_scenario(replace(BULK, replicate_count=2), range(6), **options)
    assert scores["gamma false %"] + scores["alpha false %"] < 0.1
    assert min(scores["gamma cover %"], scores["alpha cover %"]) > 92


@pytest.mark.parametrize(
    ("scenario", "options"),
    [
        (CHANGED, {}),
        (replace(CHANGED, donor_sd=0.4), {"replicate": "donor"}),
        (replace(CHANGED, donor_sd=0.4), {"covariates": "donor"}),
        (replace(CHANGED, uptake_sd=0.15), {}),
        (replace(CHANGED, efficiencies=(1, 0.75)), {}),
        (replace(CHANGED, durations=(1, 2, 4), replicate_count=2), {}),
        (replace(CHANGED, durations=(0, 3, 6), is_chase=True, noise_sd=0.05), {}),
        (replace(CHANGED, durations=(0, 3, 6), is_chase=True, noise_sd=0.05), {"replicate": None}),
        (replace(CELLS, noise_sd=0.08), {"method": "steady_state"}),
        (CELLS, {"method": "steady_state", "replicate": None}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_doubled_rates_are_estimated_in_every_design(scenario, options):
    assert_calibrated(evaluate_scenario(scenario, [0], steady=True, **options), 75)


@pytest.mark.slow
@pytest.mark.parametrize("replicate_count", [2, 3])
def test_time_course_comparison_is_calibrated(replicate_count):
    null = replace(BULK, replicate_count=replicate_count, hours_treated=2.0)
    scores = evaluate_scenario(null, range(5), time="time")
    assert scores["gamma false %"] + scores["alpha false %"] < 0.1
    assert min(scores["gamma cover %"], scores["alpha cover %"]) > 90


@pytest.mark.slow
def test_past_state_comparison_is_calibrated():
    assert_calibrated(evaluate_scenario(CELLS, [0], steady=True, replicate=None), 75)


def test_ignoring_replicates_of_cells_inflates_false_calls():
    scenario, options = replace(CELLS, noise_sd=0.2), {"method": "steady_state", "steady": True}
    assert evaluate_scenario(scenario, [0], replicate=None, **options)["alpha false %"] > 5
    assert evaluate_scenario(scenario, [0], **options)["alpha false %"] < 1


def test_alpha_ratio_matches_least_squares_on_log_counts():
    """With deep counts and slow decay, the log of new RNA is the log of alpha."""
    adata = simulate_comparison(replace(BULK, replicate_count=4, depth=1e6, durations=(0.1,)), 0)
    adata.obs["age"] = [30.0, 41, 52, 45, 50, 63, 58, 71]
    rng = np.random.default_rng(0)
    effect = np.exp(np.outer(adata.obs["age"] - 50, rng.normal(0, 0.02, adata.n_vars)))
    adata.layers.update({name: np.round(adata.layers[name] * effect) for name in ("new", "total")})
    table = storm.tl.compare(
        adata, covariates="age", size_factor=1, efficiency=1, unit="h", **OPTIONS
    )
    design = np.column_stack([np.ones(8), adata.obs["condition"] == "treated", adata.obs["age"]])
    expected = np.linalg.lstsq(design, np.log2(adata.layers["new"]))[0][1]
    assert_allclose(table["log2_alpha_ratio"], expected, atol=0.03)


def test_covariate_removes_confounded_batch_effect():
    adata = simulate_comparison(replace(CHANGED, replicate_count=4), 0)
    adata.obs["batch"] = list("aaababbb")
    in_batch = (adata.obs["batch"] == "b").to_numpy()[:, None]
    effect = np.random.default_rng(0).lognormal(0, 0.7, adata.n_vars) ** in_batch
    adata.layers.update({name: np.round(adata.layers[name] * effect) for name in ("new", "total")})
    assert_calibrated(
        score_table(storm.tl.compare(adata, covariates=["batch"], **OPTIONS), adata.var)
    )
    assert score_table(storm.tl.compare(adata, **OPTIONS), adata.var)["alpha found %"] < 50


def test_interaction_tests_difference_between_responses():
    parts = {"WT": simulate_comparison(CHANGED, 0), "KO": simulate_comparison(CHANGED, 1)}
    null = simulate_comparison(BULK, 1)
    for name in ("new", "total"):  # In the knockout, the first 25 genes do not respond.
        parts["KO"].layers[name][:, :25] = null.layers[name][:, :25]
    adata = ad.concat(parts, label="genotype", index_unique="-")
    table = storm.tl.compare(adata, interaction="genotype", interaction_reference="WT", **OPTIONS)
    assert set(table["interaction"] + table["interaction_reference"]) == {"KOWT"}
    truth = null.var.assign(true_gamma=-1.0 * (np.arange(500) < 25))
    scores = score_table(table, truth)
    assert scores["gamma found %"] > 80
    assert scores["gamma false %"] + scores["alpha false %"] < 1.5
    assert min(scores["gamma cover %"], scores["alpha cover %"]) > 90
    assert "in KO against WT" in storm.pl.volcano(table).get_title().replace("\n", " ")


@pytest.mark.parametrize("steady", [False, True])
def test_stabilisation_of_fast_genes_stays_in_table(steady):
    adata = simulate_comparison(replace(BULK, noise_sd=0.05, fast_decay_retained=0.3), 0)
    table = storm.tl.compare(adata, **OPTIONS | {"steady": steady})
    truth = adata.var["true_gamma"].to_numpy()
    assert np.median((table["log2_gamma_ratio"] / truth)[truth < -0.8]) == pytest.approx(
        1, abs=0.15
    )
    assert (table["q_gamma"][truth < -0.8] < 0.05).mean() > 0.9
    assert (table["q_gamma"][truth == 0] < 0.05).mean() < 0.05
    assert (table["q_alpha"] < 0.05).mean() < 0.02


def test_uniform_change_of_decay_stays_in_table(caplog):
    adata = simulate_comparison(replace(BULK, shared_gamma_ratio=2), 0)
    table = storm.tl.compare(adata, **OPTIONS)
    assert table["log2_gamma_ratio"].median() == pytest.approx(1, abs=0.15)
    assert table.attrs["shared_shift"]["treated"]["gamma"] == pytest.approx(1, abs=0.15)
    assert (table["q_alpha"] < 0.05).mean() < 0.02
    assert "Most genes change together" in caplog.text


@pytest.mark.parametrize("efficiencies", [(1, 0.75), (0.75, 1)])
def test_efficiency_difference_is_removed_unless_given(efficiencies, caplog):
    adata = simulate_comparison(replace(BULK, noise_sd=0.05, efficiencies=efficiencies), 0)
    table = storm.tl.compare(adata, **OPTIONS)
    assert (table[["q_gamma", "q_alpha"]] < 0.05).to_numpy().mean() < 0.01
    ratio = efficiencies[1] / efficiencies[0]
    assert table.attrs["efficiency_ratio"]["treated"] == pytest.approx(ratio, rel=0.08)
    assert "labeling efficiency of 'treated'" in caplog.text
    table = storm.tl.compare(adata, efficiency=1, **OPTIONS)
    assert table.attrs["efficiency_ratio"]["treated"] == 1
    assert table["log2_gamma_ratio"].median() / np.log2(ratio) > 1


def test_inhibitor_is_distinguished_from_missing_label():
    scenario = replace(BULK, shared_alpha_ratio=0.05, hours_treated=2.5)
    adata = simulate_comparison(scenario, 0)
    table = storm.tl.compare(adata, **scenario.options)
    assert table["log2_alpha_ratio"].median() == pytest.approx(np.log2(0.05), abs=0.3)
    assert (table["q_gamma"] < 0.05).mean() < 0.01

    adata = simulate_comparison(replace(BULK, efficiencies=(1, 0.05)), 0)
    assert set(storm.tl.compare(adata, **scenario.options)["status"]) == {"few_cells"}


def test_silenced_genes_are_not_called_stabilised():
    adata = simulate_comparison(BULK, 0)
    silenced = simulate_comparison(replace(BULK, shared_alpha_ratio=0.04, hours_treated=2.0), 0)
    for name in ("new", "total"):
        adata.layers[name][:, :40] = silenced.layers[name][:, :40]
    true_half_life = adata.var["true_half_life"].to_numpy()[:40]

    table = storm.tl.compare(adata, **BULK.options)[:40]
    assert set(table["past"]) == {"unknown"}
    assert not (table["q_gamma"] < 0.05).any()
    assert np.median(table["half_life"] / true_half_life) == pytest.approx(1, abs=0.25)
    rates = storm.tl.rates_by_group(adata, groupby="condition", duration="duration")
    for rows in (table, rates[rates["group"] == "treated"][:40]):
        is_covered = (rows["half_life_low"] <= true_half_life) & (
            true_half_life <= rows["half_life_high"]
        )
        assert is_covered.mean() > 0.85

    table = storm.tl.compare(adata, **OPTIONS)[:40]
    assert set(table["past"]) == {"steady"}
    assert (table["q_gamma"] < 0.05).mean() > 0.9


@pytest.mark.slow
def test_group_names_do_not_select_model(simulated):
    adata = simulated("time_course", n_cells=1500, n_genes=120, seed=5)
    options = {"groupby": "name", "time": "time", "duration": "duration", "lag": 0, "efficiency": 1}
    tables = []
    for pattern in ("{:g}h", "T{:g}"):
        adata.obs["name"] = adata.obs["time"].map(pattern.format)
        table = storm.tl.compare(adata, reference=pattern.format(0), **options)
        tables.append(table.sort_values("p_alpha"))
    assert_allclose(tables[0]["p_gamma"], tables[1]["p_gamma"], rtol=1e-4)
    assert (tables[0]["q_gamma"] < 0.05).mean() < 0.01


@pytest.fixture(scope="module")
def screen():
    """200 perturbations of 25 cells. The first acts on stability, the second on transcription."""
    rng, gene_count = np.random.default_rng(0), 120
    target = rng.permutation(np.append(np.repeat(np.arange(200), 25), np.full(500, -1)))[:, None]
    is_affected = np.arange(gene_count) < 15
    gamma_ratio, alpha_ratio = (1 + 2.0 * (is_affected & (target == index)) for index in (0, 1))
    gamma = rng.lognormal(np.log(0.2), 0.5, gene_count) * gamma_ratio
    total = rng.poisson(rng.lognormal(1.5, 0.5, gene_count) * alpha_ratio / gamma_ratio)
    layers = {"new": rng.binomial(total, -np.expm1(-2 * gamma)), "total": total}
    obs = pd.DataFrame({"target": [f"T{index}" for index in target[:, 0]]}).rename(str)
    adata = ad.AnnData(obs=obs, layers={name: sparse.csr_array(x) for name, x in layers.items()})
    options = {
        "groupby": "target",
        "reference": "T-1",
        "duration": 2,
        "steady": True,
        "size_factor": 1,
    }
    return adata, options, storm.tl.compare(adata, **options)


def test_screen_is_calibrated_and_summarised(screen):
    _, _, table = screen
    null = table[~table["group"].isin(["T0", "T1"])]
    for rate in ("gamma", "alpha"):
        assert 0.03 < (null[f"p_{rate}"] < 0.05).mean() < 0.06
    summary = storm.tl.summarize_comparison(table).set_index("group")
    assert summary["mechanism"][["T0", "T1"]].tolist() == ["stability", "transcription"]
    assert (summary["mechanism"] == "none").sum() >= 197
    assert summary.loc["T0", "n_gamma_up"] >= 13
    assert {"T0", "T1"} <= {text.get_text() for text in storm.pl.perturbations(table).texts}


@pytest.mark.slow
def test_screen_matches_comparison_of_one_group(screen):
    adata, options, table = screen
    subset = adata[adata.obs["target"].isin(["T-1", "T199"])]
    expected = storm.tl.compare(subset, method="steady_state", **options)
    columns = ["log2_gamma_ratio", "p_gamma", "log2_alpha_ratio_low", "q_alpha"]
    assert_allclose(table[table["group"] == "T199"][columns], expected[columns], atol=1e-3)


def test_request_beyond_memory_is_refused(screen, monkeypatch):
    adata, options, _ = screen
    monkeypatch.setattr("_storm_common.memory.get_available_memory", lambda: 5e6)
    with pytest.raises(storm.InputError, match="201 groups"):
        storm.tl.compare(adata, **options)


def test_alpha_p_value_matches_exact_test_at_low_counts():
    rng = np.random.default_rng(0)
    total = np.full((200, 300), 40)
    new = rng.binomial(total, rng.uniform(0.001, 0.003, 300))
    new[:100, 0], new[100:, 0] = 0, np.arange(100) < 14
    obs = pd.DataFrame({"group": np.repeat(["a", "b"], 100)}).rename(str)
    adata = ad.AnnData(obs=obs, layers={"new": new, "total": total})
    options = {
        "duration": 0.02,
        "unit": "h",
        "size_factor": 1,
        "efficiency": 1,
        "method": "steady_state",
    }
    table = storm.tl.compare(adata, groupby="group", steady=True, **options)
    counts = new[100:].sum(axis=0), new.sum(axis=0)
    cumulative = stats.binom.cdf(*counts, 0.5) - stats.binom.pmf(*counts, 0.5) / 2
    mid_p = 2 * np.minimum(cumulative, 1 - cumulative)
    assert np.median(np.abs(np.log(table["p_alpha"] / mid_p))) < 0.1
    assert mid_p[0] / 3 < table["p_alpha"][0] < 0.01


def test_alpha_is_tested_from_zero_and_genes_match_symbols():
    adata = simulate_comparison(CELLS, 0)
    adata.var["gene_name"] = "Sym" + adata.var_names
    is_control = (adata.obs["condition"] == "control").to_numpy()
    for name, count in {"new": 5, "total": 10}.items():
        adata.layers[name][:, 1] = count * ~is_control
        adata.layers[name][:, 2] = 20 * count * (np.arange(adata.n_obs) == 3)  # All in one cell.
    table = storm.tl.compare(adata, genes=["Sym1", "Sym2"], **CELL_OPTIONS | {"replicate": None})
    assert list(table["gene_name"]) == ["Sym1", "Sym2"]
    assert 6 < table["log2_alpha_ratio"][0] < 12
    assert table["p_alpha"][0] < 1e-20
    assert table["p_alpha"][1] > 0.01


def test_group_rates_equal_fit_of_its_cells(simulated):
    adata = simulated()
    options = {"duration": "duration", "method": "steady_state", "size_factor": "true_size_factor"}
    options |= {"efficiency": 1, "lag": 0}
    table = storm.tl.rates_by_group(adata, groupby="cell_type", steady=True, **options)
    assert not adata.uns
    columns = ["alpha", "gamma", "half_life"]
    for name, rows in table.groupby("group"):
        subset = adata[adata.obs["cell_type"] == name].copy()
        storm.tl.fit(subset, **options)
        assert list(rows["gene"]) == list(adata.var_names)
        assert_allclose(rows[columns], subset.var[[f"storm_{x}" for x in columns]], rtol=1e-5)


def test_small_silent_and_unlabeled_groups_get_status():
    adata = simulate_comparison(CELLS, 0)
    adata.obs.iloc[:45, 0] = ["rare"] * 10 + ["dmso"] * 30 + [None] * 5
    adata.obs.loc[adata.obs["condition"] == "dmso", "duration"] = 0
    adata.layers["new"][10:40] = 0
    for name in ("new", "total"):
        adata.layers[name][adata.obs["condition"] == "treated", 1] = 0
    options = {"groupby": "condition", "duration": "duration", "method": "steady_state"}
    for table in (storm.tl.rates_by_group(adata, **options), storm.tl.compare(adata, **options)):
        status = table.set_index(["group", "gene"])["status"]
        assert set(status["rare"]) == set(status["dmso"]) == {"few_cells"}
        assert status["treated", "1"] == "no_counts"
    assert (table["p_gamma"].notna() == (table["status"] == "ok")).all()


def test_swapping_reference_inverts_ratios():
    adata = simulate_comparison(CHANGED, 0)
    forward, reverse = (
        storm.tl.compare(adata, reference=name, **OPTIONS) for name in ("control", "treated")
    )
    assert_allclose(forward["log2_alpha_ratio"], -reverse["log2_alpha_ratio"], atol=0.01)
    assert_allclose(forward["log2_gamma_ratio_low"], -reverse["log2_gamma_ratio_high"], atol=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference": "mock"}, "'control', 'treated'"),
        ({"replicate": "condition"}, "two or more replicates"),
        ({"groupby": "batch"}, "column of obs"),
        ({"covariates": "condition"}, "do not determine the group"),
        ({"covariates": "incomplete"}, "1 have none"),
        ({"covariates": "dose", "replicate": "pool"}, "one finite value"),
        ({"interaction": "condition"}, "other than groupby"),
        ({"interaction": "donor", "interaction_reference": "x"}, "interaction_reference"),
        ({"interaction": "donor"}, "is 'donor0': Expected two or more replicates"),
        ({"covariates": 3}, "covariates"),
        ({"interaction_reference": "x"}, "Expected interaction="),
        ({"first_stage": "scvelo"}, "each group"),
        ({"efficency": 0.5}, "'efficency'"),
    ],
)
def test_invalid_options_raise_input_error(options, message):
    adata = simulate_comparison(BULK, 0)
    adata.obs = adata.obs.assign(
        incomplete=[None, *"ababa"], dose=np.arange(6.0), pool=list("aabccd")
    )
    with pytest.raises(storm.InputError, match=message):
        storm.tl.compare(adata, **OPTIONS | options)


def test_invalid_selected_share_raises_input_error():
    with pytest.raises(storm.InputError, match="selected_share"):
        storm.tl.rates_by_group(
            simulate_comparison(BULK, 0), groupby="condition", duration=2, selected_share=-1
        )


def test_figures_show_calls_and_means():
    adata = simulate_comparison(CHANGED, 0)
    table = storm.tl.compare(adata, **OPTIONS)
    faster_count = ((table["q_gamma"] < 0.05) & (table["log2_gamma_ratio"] > 0)).sum()
    assert len(storm.pl.volcano(table).collections[1].get_offsets()) == faster_count > 40
    assert [text.get_text() for text in storm.pl.volcano(table, genes="3").texts] == ["3"]
    collections = storm.pl.synthesis_and_stability(table).collections
    assert sum(len(points.get_offsets()) for points in collections) == len(table)
    ax = storm.pl.gene_by_condition(adata, "0", groupby="condition", duration=2, size_factor=1)
    new, total = (
        adata.to_df(x)["0"].groupby(adata.obs["condition"]).mean() for x in ("new", "total")
    )
    assert_allclose([bar.get_height() for bar in ax.patches], [*(total - new), *new])


@pytest.mark.slow
def test_command_writes_parquet_and_summary(tmp_path):
    adata = simulate_comparison(replace(CHANGED, donor_sd=0.3), 0)
    storm.write(adata, tmp_path / "samples.h5ad")
    arguments = "--groupby condition --duration 2 --steady --covariates donor --format parquet"
    output = tmp_path / "results"
    assert (
        main(["compare", str(tmp_path / "samples.h5ad"), *arguments.split(), "--out", str(output)])
        == 0
    )
    expected = storm.tl.compare(
        adata, groupby="condition", duration=2, steady=True, covariates="donor"
    )
    table = pd.read_parquet(output / "comparison.parquet")
    assert_allclose(table["q_gamma"], expected["q_gamma"])
    assert table.attrs["method"] == expected.attrs["method"]
    assert pd.read_csv(output / "summary.csv")["mechanism"].tolist() == ["both"]
