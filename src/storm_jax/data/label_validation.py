"""Checks of each cell's labeled fraction against the design that was stated for it."""

import numpy as np
from jaxtyping import Bool, Float, Int

from _storm_common.errors import InputError
from storm_jax.data.batches import sum_counts_by_index
from storm_jax.data.experiment import Experiment, PerCell
from storm_jax.data.strata import Strata

_MIN_Z_SCORE = 3.0
_MAX_UNLABELED_RATIO = 0.1
"""A cell below this ratio of its labeled fraction to the expected one is unlabeled."""
_MAX_INTERMEDIATE_RATIO = 0.05
"""Of the cells with up to three times that ratio, to the fully labeled cells."""
_MIN_EXPECTED_COUNT = 15.0
"""The expected labeled count that a cell needs to be tested."""
_MAX_INDIVIDUAL_ROW_COUNT = 50
"""Up to this many unlabeled rows are tested for an inhibitor one by one, and more by stratum."""
_MIN_INHIBITOR_GENE_COUNT = 30
_MAX_HALF_LIFE = 60.0
_ADVICE = (
    "Check that duration= is the labeling time, not the sampling time. If the label was washed "
    "out, use method='chase'; if only in some cells, mark them as 'chase' and the others as "
    "'pulse' in obs['exp_type']. If efficiencies differ, give them with efficiency=."
)


def find_unlabeled_cells(
    experiment: Experiment, labeled: PerCell, total: PerCell
) -> Bool[np.ndarray, " cells"]:
    """Pulsed cells with enough counts and almost no label. `labeled` is corrected.

    Cells whose transcription was inhibited are not among them.
    """
    cells = experiment.pulsed & (total > 0)
    if not cells.any():
        return cells
    strata = Strata.from_experiment(experiment, cells)
    fraction = labeled / np.where(cells, total, 1)
    expected = _compute_expected_fractions(strata, fraction)[strata.level]
    is_tested = cells & (expected * total >= _MIN_EXPECTED_COUNT)
    is_unlabeled = is_tested & (fraction < _MAX_UNLABELED_RATIO * expected)
    is_low = is_tested & (fraction < 3 * _MAX_UNLABELED_RATIO * expected)

    def count_in_stratum(mask: np.ndarray) -> Int[np.ndarray, " cells"]:
        return np.bincount(strata.level[mask], minlength=strata.used_count)[strata.level]

    # Unless the fractions are bimodal, the lowest are those of cells that transcribe little.
    intermediate_count = count_in_stratum(is_low & ~is_unlabeled)
    labeled_count = count_in_stratum(is_tested & ~is_low)
    is_bimodal = intermediate_count <= _MAX_INTERMEDIATE_RATIO * labeled_count
    is_unlabeled &= count_in_stratum(is_unlabeled) > intermediate_count
    is_unlabeled = is_bimodal & (is_unlabeled | (is_tested & (labeled <= 0)))
    # Shallow cells are tested together, since a pulse within the lag labels none of them.
    pooled, pooled_expected = (
        np.bincount(strata.level[cells], x[cells])[strata.level]
        for x in (labeled, expected * total)
    )
    is_empty = (pooled < _MAX_UNLABELED_RATIO * pooled_expected) & (
        pooled_expected >= _MIN_EXPECTED_COUNT
    )
    is_unlabeled |= cells & is_empty & (experiment.duration < experiment.duration[cells].max())
    if is_unlabeled.any() and (cells & ~is_unlabeled).any():
        is_few = is_unlabeled.sum() <= _MAX_INDIVIDUAL_ROW_COUNT
        sample = np.where(
            is_unlabeled, 1 + (is_unlabeled.cumsum() - 1 if is_few else strata.level), 0
        )
        is_unlabeled &= ~_detect_inhibition(experiment, np.where(cells, sample, -1))[sample]
    return is_unlabeled


def _detect_inhibition(
    experiment: Experiment, sample: Int[np.ndarray, " cells"]
) -> Bool[np.ndarray, " samples"]:
    """Whether each sample has lost the RNA that the labeled cells, sample 0, replaced.

    Without transcription, the totals of fast genes fall relative to those of slow genes. Without a
    label, they do not.
    """
    new, total = sum_counts_by_index(experiment, sample, int(sample.max()) + 1)
    is_covered = total[0] >= max(_MIN_EXPECTED_COUNT, np.median(total[0]))
    if is_covered.sum() < _MIN_INHIBITOR_GENE_COUNT:
        return np.zeros(len(total), bool)
    fraction = (new[0, is_covered] / total[0, is_covered]).clip(0, 0.99)
    slow, _, fast = np.array_split(np.argsort(fraction), 3)
    expected_change = np.median(np.log1p(-fraction[fast])) - np.median(np.log1p(-fraction[slow]))
    scaled_reference = total[0, is_covered] * (total.sum(axis=1) / total[0].sum())[:, None]
    log_ratio = np.log((total[:, is_covered] + 0.5) / (scaled_reference + 0.5))
    change = np.median(log_ratio[:, fast], axis=1) - np.median(log_ratio[:, slow], axis=1)
    error = np.sqrt(np.pi / 2 * sum(log_ratio[:, x].var(axis=1) / len(x) for x in (slow, fast)))
    return change < np.minimum(expected_change / 2, -_MIN_Z_SCORE * error)


def _compute_expected_fractions(strata: Strata, fraction: PerCell) -> Float[np.ndarray, " strata"]:
    levels = range(strata.used_count)
    hours, harvest = strata.design.began[levels], strata.design.harvest[levels]
    upper = np.array([np.quantile(fraction[strata.level == level], 0.9) for level in levels])
    # The labeled fraction rises with duration, and at most in proportion to it.
    expected = (upper * np.minimum(1, hours[:, None] / hours)).max(axis=1)
    # Transcription can differ between harvests, so there a labeled stratum is its own reference.
    return np.where(
        np.ptp(harvest) > 0 and upper > _MAX_UNLABELED_RATIO * expected, upper, expected
    )


def validate_trend(
    hours: PerCell, fraction: PerCell, group: Int[np.ndarray, " cells"], is_chase: bool
) -> None:
    """Within each group, the labeled fraction rises with a pulse's hours, and falls in a chase."""
    require_trend = _require_decrease if is_chase else _require_increase
    for number in np.unique(group):
        durations, level, cell_count = np.unique(
            hours[group == number], return_inverse=True, return_counts=True
        )
        if len(durations) > 1:
            values = fraction[group == number]
            mean = np.bincount(level, values) / cell_count
            variance = np.sum((values - mean[level]) ** 2) / max(1, len(values) - len(durations))
            require_trend(durations, mean, variance / cell_count)


def _require_decrease(hours: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> None:
    # A washout delay and unequal efficiencies can raise the fraction a little.
    if 0.8 * mean[-1] - mean[0] > _MIN_Z_SCORE * np.sqrt(variance[0] + variance[-1]):
        raise InputError(
            "Expected the labeled fraction to fall in a chase; it rises "
            f"{_format_change(hours, mean, 0, -1)}. Use method='auto'."
        )


def _require_increase(hours: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> None:
    margin = _MIN_Z_SCORE * np.sqrt(variance[:, None] + variance)
    is_longer = hours >= 1.5 * hours[:, None]
    decrease = np.where(is_longer, 0.8 * mean[:, None] - mean - margin, -1)
    if decrease.max() > 0:
        change = _format_change(hours, mean, *divmod(int(decrease.argmax()), len(hours)))
        raise InputError(
            f"Expected the labeled fraction to rise with duration; it falls {change}. {_ADVICE}"
        )
    # Even near saturation, the fraction rises by a tenth for each doubling of the duration.
    min_mean = mean[0] + (1 - mean[0]) * mean[0] * 0.1 * np.log2(hours[-1] / hours[0])
    if hours[-1] >= 2 * hours[0] and mean[0] < 0.9 and (mean + margin[0]).max() < min_mean:
        raise InputError(
            "Expected the labeled fraction to rise with duration; it stays level, "
            f"{_format_change(hours, mean, 0, -1)}. {_ADVICE}"
        )


def _format_change(hours: np.ndarray, mean: np.ndarray, first: int, last: int) -> str:
    return f"from {mean[first]:.1%} at {hours[first]:g} h to {mean[last]:.1%} at {hours[last]:g} h"


def validate_duration_unit(hours: PerCell, fraction: PerCell) -> None:
    """Minutes that are read as hours multiply every half-life by 60."""
    durations, level = np.unique(hours, return_inverse=True)
    mean = np.bincount(level, fraction) / np.bincount(level)
    half_life = compute_implied_half_life(mean, durations).min()
    if half_life > _MAX_HALF_LIFE:
        raise InputError(
            f"Expected a unit for the durations: as hours, they give RNA a half-life of "
            f"{half_life:.0f} h. If they are minutes, pass unit='min'; if they are hours, "
            "pass unit='h'."
        )


def compute_implied_half_life(
    fraction: Float[np.ndarray, "..."], hours: Float[np.ndarray, "..."]
) -> Float[np.ndarray, "..."]:
    """The half-life at which a pulse of `hours` labels `fraction` of RNA at steady state."""
    return np.log(2) * hours / -np.log1p(-fraction.clip(1e-12, 1 - 1e-12))
