import anndata as ad
import numpy as np
import pandas as pd
import pytest

import cshmm_jax as cshmm

FORK = {"parent": [-1, 0, 0], "n_tfs": 20, "tfs_per_path": 2}
# When each TF's activity starts to rise, and to fall again. The cells run from 0 to 3.
RESPONSE_TIMES = {"Before": (-1, 9), "Across": (1.7, 9), "Late": (2.8, 9), "Pulse": (1.2, 2.4)}


@pytest.fixture(scope="module")
def line():
    """Three paths in a row. The curves are smooth at the nodes, and not of the model's form."""
    rng = np.random.default_rng(0)
    time = (np.arange(500) + 0.5) * 3 / 500
    x = 5 + np.sin(rng.uniform(0.5, 1.5, 600) * time[:, None] + rng.uniform(0, 7, 600))
    for number, (rise, fall) in enumerate(RESPONSE_TIMES.values()):
        activity = np.sqrt(0.1 + (time - rise).clip(0, 9)) - 1.5 * (time - fall).clip(0, 9)
        response = np.outer((activity - activity.mean()) / np.ptp(activity), rng.uniform(3, 6, 30))
        x[:, 30 * number : 30 * number + 30] = rng.uniform(4, 6, 30) + response
    adata = ad.AnnData(rng.normal(x, 0.7).astype(np.float32), pd.DataFrame(index=time.astype(str)))
    names = [*RESPONSE_TIMES, *(f"Inactive{number}" for number in range(16))]
    targets = pd.DataFrame({"source": np.repeat(names, 30), "target": adata.var_names})
    tree = cshmm.Tree([-1, 0, 1], time.astype(int))
    cshmm.tl.fit(adata, time=None, targets=targets, init=tree, search=False)
    adata.obs["true"] = time
    return adata


def get_onset(line, tf, path, direction=1):
    """Get the row of a TF, and its onset in simulated time."""
    row = line.uns["cshmm"]["tfs"].set_index(["tf", "path", "direction"]).loc[tf, path, direction]
    return row, np.interp(
        row["pseudotime"], np.sort(line.obs["cshmm_pseudotime"]), line.obs["true"]
    )


def test_onset_can_precede_its_path(line):
    row, true_time = get_onset(line, "Across", 2)
    assert row["onset_high"] < 0
    assert row["pseudotime"] == pytest.approx(2 + row["onset"])
    assert true_time == pytest.approx(1.7, abs=0.06)


def test_late_onset_is_recovered(line):
    assert get_onset(line, "Late", 2)[1] == pytest.approx(2.8, abs=0.06)


def test_rise_and_fall_have_separate_onsets(line):
    assert get_onset(line, "Pulse", 1)[1] == pytest.approx(1.2, abs=0.1)
    assert get_onset(line, "Pulse", 2, -1)[1] == pytest.approx(2.4, abs=0.1)


def test_onset_before_first_cells_has_open_interval(line, tmp_path):
    line.write_h5ad(tmp_path / "fit.h5ad")
    row, _ = get_onset(ad.read_h5ad(tmp_path / "fit.h5ad"), "Before", 0)
    assert row["pseudotime_low"] == -np.inf
    assert row["pseudotime_high"] < 0.3
    ax = cshmm.pl.onsets(line, 0)
    assert np.isfinite(ax.collections[0].get_segments()).all()
    assert len(ax.collections[2].get_offsets()) >= 1


def test_tf_pairs_orders_tfs_across_paths(line):
    pairs = cshmm.tl.tf_pairs(line).query("first == 'Pulse' and second == 'Late'")
    pair = pairs.query("first_direction == 1").iloc[0]
    assert (pair["first_path"], pair["second_path"], pair["ordered"]) == (1, 2, True)


@pytest.mark.parametrize("noise", [{"depth": 2000}, {"dropout": 0.1}])
@pytest.mark.slow
def test_onset_intervals_cover_simulated_onsets(noise):
    matches = []
    for seed in range(10, 18):
        adata, targets = cshmm.datasets.simulate(
            500, 600, onsets=(0, 0.9), seed=seed, **FORK, **noise
        )
        tree = cshmm.Tree(FORK["parent"], adata.obs["true_path"].to_numpy(int))
        cshmm.tl.fit(adata, targets=targets, init=tree, search=False)
        expected = adata.uns["true_tfs"].rename(columns={"onset": "true"})
        matches.append(adata.uns["cshmm"]["tfs"].merge(expected, on=["path", "tf", "direction"]))
    matches = pd.concat(matches)
    assert len(matches) >= 24  # Of 32. The latest TFs leave few cells to see them in.
    assert (matches["onset"] - matches["true"]).abs().median() < 0.06
    assert matches["true"].between(matches["onset_low"], matches["onset_high"]).mean() >= 0.85


@pytest.mark.slow
def test_late_onsets_add_no_path():
    adata, targets = cshmm.datasets.simulate(500, 600, onsets=(0.75, 0.75), seed=10, **FORK)
    cshmm.tl.fit(adata, targets=targets)
    assert list(adata.uns["cshmm"]["parent"]) == FORK["parent"]
    onsets = adata.uns["cshmm"]["tfs"].set_index("tf")["onset"]
    np.testing.assert_allclose(onsets[adata.uns["true_tfs"]["tf"]], [0.75] * 4, atol=0.1)
