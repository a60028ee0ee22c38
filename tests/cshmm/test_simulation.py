import numpy as np
import pytest

import cshmm_jax as cshmm


def simulate_fork(**options):
    return cshmm.datasets.simulate(500, 600, parent=[-1, 0, 0], **options)[0]


def test_depth_returns_umi_counts():
    adata = simulate_fork(depth=800)
    counts = adata.layers["counts"].toarray()
    assert counts.sum(axis=1).mean() == pytest.approx(800, rel=0.1)
    expected = np.log2(1 + 800 * counts / counts.sum(axis=1, keepdims=True))
    np.testing.assert_allclose(adata.X.toarray(), expected, atol=1e-5)


def test_onsets_lie_in_their_range():
    assert simulate_fork(onsets=(0.6, 0.9)).uns["true_tfs"]["onset"].between(0.6, 0.9).all()


def test_lag_and_gap_change_the_sampling():
    obs = simulate_fork(lag=1.0, gap=0.4).obs
    assert obs["time"][obs["true_path"] == 0].mean() > 0.4
    assert obs["true_t"].min() >= 0.4


def test_batches_shift_the_same_cells():
    plain, shifted = simulate_fork(), simulate_fork(n_batches=3, batch_effect=0.5)
    shift = (shifted.X - plain.X)[shifted.obs["batch"] == "b1"]
    assert shift.std(axis=0).max() < 1e-4
    assert shift[0].std() == pytest.approx(0.5, rel=0.1)


@pytest.mark.parametrize(
    ("option", "columns"), [("stress", ["true_stress"]), ("cell_cycle", ["S_score", "G2M_score"])]
)
def test_obs_columns_explain_nuisance_shifts(option, columns):
    adata = simulate_fork(**{option: 2.0})
    shift, scores = adata.X - simulate_fork().X, adata.obs[columns].to_numpy()
    assert np.abs(shift).max() > 1.9
    np.testing.assert_allclose(scores @ np.linalg.lstsq(scores, shift)[0], shift, atol=1e-4)


@pytest.mark.parametrize("options", [{"onsets": (0, 1)}, {"gap": 1}, {"lag": -1}])
def test_simulate_rejects_invalid_options(options):
    with pytest.raises(cshmm.InputError):
        simulate_fork(**options)
