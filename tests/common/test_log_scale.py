"""Detection of the transformation that was applied to counts."""

import numpy as np
import pytest

from _storm_common.log_scale import Scale, detect_scale, find_normalization

RNG = np.random.default_rng(0)
COUNTS = RNG.poisson(RNG.lognormal(0, 1, 300) * RNG.lognormal(0, 0.4, (40, 1))).astype(float)
NORMALIZED = 1e4 * COUNTS / COUNTS.sum(axis=1, keepdims=True)
CONTINUOUS = RNG.lognormal(1, 1.5, COUNTS.shape) * (COUNTS > 0)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (COUNTS, Scale("counts")),
        (NORMALIZED, Scale("scaled_counts")),
        (np.log1p(COUNTS), Scale("log_counts", np.e)),
        (np.log1p(COUNTS).round(3), Scale("log_counts", np.e)),
        (np.log10(1 + COUNTS), Scale("log_counts", 10)),
        (np.log2(1 + NORMALIZED), Scale("log_scaled_counts", 2)),
        (np.log1p(np.log1p(NORMALIZED)), Scale("double_log", np.e)),
        (CONTINUOUS, Scale("unknown")),
        (np.log2(1 + CONTINUOUS).round(2), Scale("unknown")),
    ],
)
def test_detect_scale(values, expected):
    assert detect_scale(values.astype(np.float32).astype(float)) == expected


def test_find_normalization():
    assert find_normalization(np.log2(1 + NORMALIZED), np.e) == pytest.approx((2, 1e4))
    assert find_normalization(np.log2(1 + COUNTS), np.e) == (np.e, 0)
