"""When a TF starts to act: the change point of the summed expression of its targets."""

from collections.abc import Collection
from functools import cache
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float

from cshmm_jax.model.basis import ONSET_STEP, ONSETS, get_basis, get_constant_coefficients
from cshmm_jax.model.emission import GRID, compute_placement_errors
from cshmm_jax.model.genes import GeneScale
from cshmm_jax.model.parameters import Model
from cshmm_jax.model.sums import StateSums
from cshmm_jax.model.tree import find_route
from cshmm_jax.regulators.network import Network

_Z_95 = 1.96
_MIN_EFFECTIVE_TARGETS = 2  # The timing of one gene is no evidence of the timing of its TF.
# Two fractions of the standard error of one cell's t, chosen on simulations.
_NODE_ERROR_FRACTION = 0.7
_BIAS_FRACTION = 0.5
_SINGLE_RATES = np.geomspace(0.1, 10, 8)[:, None, None]
_MAX_MIXED_RATES = np.array([4, 10, 25])[:, None, None]


class Onset(NamedTuple):
    """An estimate and its 95% interval, in paths from the start of the TF's path."""

    onset: float
    onset_low: float
    onset_high: float


class Response(NamedTuple):
    """A TF whose activity rises (+1) or falls (-1) on a path."""

    path: int
    tf: int
    direction: int


class RiseTemplates(NamedTuple):
    """The curves that activity may follow over consecutive paths, of which the last starts at 0."""

    onsets: Float[np.ndarray, " onsets"]
    curves: Float[np.ndarray, "onsets rates paths terms"]

    def standardise_curves(self, counts: Float[np.ndarray, "paths grid"]) -> Self:
        """Centre and scale the curves over the cells, so a product with moments is a z-score."""
        values = self.curves @ get_basis().T
        level = np.tensordot(values, counts / counts.sum())[..., None, None]
        squares = np.tensordot((values - level) ** 2, counts)[..., None, None]
        centred = self.curves - level * get_constant_coefficients()
        return self._replace(curves=centred / np.sqrt(squares + 1e-3))


@cache
def _build_templates(path_count: int) -> RiseTemplates:
    """Extend the model's curves across nodes."""
    steps_per_path = round(1 / ONSET_STEP)
    onsets = np.arange((1 - path_count) * steps_per_path, len(ONSETS)) / steps_per_path
    time = np.arange(1 - path_count, 1)[:, None] + GRID
    elapsed = np.maximum(time - onsets[:, None, None, None], 0)
    single_rate = np.expm1(-_SINGLE_RATES * elapsed) / np.expm1(-_SINGLE_RATES)
    # Targets that respond at different rates add up to a fast start and a long tail.
    mixed_rates = np.log1p(_MAX_MIXED_RATES * elapsed) / np.log1p(_MAX_MIXED_RATES)
    return RiseTemplates(onsets, np.concatenate([single_rate, mixed_rates], axis=1) @ get_basis())


def estimate_onsets(
    responses: Collection[Response],
    significant: Collection[Response],
    network: Network,
    scores: Float[np.ndarray, "paths genes"],
    model: Model,
    sums: StateSums,
    scale: GeneScale,
) -> list[Onset]:
    """Estimate the onset of each response on the route from the root.

    The search extends back one path at a time, while the same response is `significant` there or
    may have begun earlier. Extending further would include earlier, separate responses.
    """
    parent, errors = np.asarray(model.parent), np.asarray(compute_placement_errors(model))
    counts = np.asarray(sums.counts)

    @cache
    def get_templates(*paths: int) -> RiseTemplates:
        return _build_templates(len(paths)).standardise_curves(counts[list(paths)])

    def estimate_on_route(response: Response) -> Onset:
        genes, signs = network.get_targets(response.tf)
        signs = response.direction * signs
        # Only targets that follow the TF indicate its onset, in proportion to their squared score.
        weight = np.maximum(signs * scores[response.path, genes], 0) ** 2
        genes, weight = genes[weight > 0], (signs * weight)[weight > 0]
        weight /= np.sqrt(scale.variance[genes] * (weight**2).sum())
        moments = weight[:, None, None] * sums.moments[genes]
        route = find_route(parent, response.path)
        for start in reversed(range(len(route))):
            if start and response._replace(path=route[start - 1]) in significant:
                continue
            paths = route[start:]
            estimate = estimate_onset(
                moments[:, paths],
                get_templates(*paths.tolist()),
                counts[paths].sum(axis=1),
                errors[paths],
            )
            is_bounded, is_undetermined = estimate.onset_low > -np.inf, estimate.onset_high == 1
            if is_bounded or is_undetermined:
                break
        return estimate

    return [estimate_on_route(response) for response in responses]


def estimate_onset(
    moments: Float[np.ndarray, "targets paths terms"],
    templates: RiseTemplates,
    cell_counts: Float[np.ndarray, " paths"],
    placement_error: Float[np.ndarray, " paths"],
) -> Onset:
    """Find the best onset, and the interval of those that the targets do not reject.

    The targets are weighted so that their sum rises and has unit variance. If the interval reaches
    the first cells, the rise may have begun before them, and that end is open.
    """
    onsets, curves = templates
    best_rate = np.tensordot(curves, moments.sum(axis=0)).argmax(axis=1)
    best_curves = curves[np.arange(len(onsets)), best_rate]
    contributions = np.tensordot(moments, best_curves, ((1, 2), (1, 2)))
    best = int(contributions.sum(axis=0).argmax())
    onset = onsets[best]
    earliest, latest = onsets[_select_plausible_onsets(contributions, best)][[0, -1]]

    # The t axis is itself estimated: it is a rank among few cells, between uncertain nodes.
    path, t = int(onset // 1) - 1, onset % 1
    rank_variance = (t * (1 - t) + 0.25 * (1 - t) ** 2) / max(cell_counts[path], 1)
    node_variance = (_NODE_ERROR_FRACTION * placement_error[path]) ** 2
    axis_margin = _Z_95 * np.sqrt(rank_variance + node_variance)
    lower_margin = np.hypot(onset - earliest + ONSET_STEP / 2, axis_margin)
    upper_margin = np.hypot(latest - onset + ONSET_STEP / 2, axis_margin)
    if best:  # Placement errors smooth the change point, which biases it towards the start.
        bias = ONSET_STEP * int(_BIAS_FRACTION * placement_error[path] / ONSET_STEP)
        onset = min(onset + bias, onsets[-1])
    low = onset - lower_margin if min(earliest, onset - lower_margin) > onsets[0] else -np.inf
    high = min(onset + upper_margin, 1) if latest < onsets[-1] else 1
    return Onset(*np.round([onset, low, high], 3).tolist())


def _select_plausible_onsets(
    contributions: Float[np.ndarray, "targets onsets"], best: int
) -> Bool[np.ndarray, " onsets"]:
    """Compare each onset with the best, from each target's contribution to its z-score.

    Real targets disagree more than their noise explains. For a quadratic profile, a loss of z / 2
    deviations between targets is the sandwich interval, as z^2 / 2 nats is the likelihood interval.
    """
    from scipy.special import stdtrit

    at_best = contributions[:, best]
    z_score = at_best.sum()
    effective_count = max(z_score, 0) ** 2 / max((at_best**2).sum(), 1e-12)
    if effective_count < _MIN_EFFECTIVE_TARGETS:
        return np.ones(contributions.shape[1], dtype=bool)
    loss = at_best[:, None] - contributions
    # Targets that differ only in the size of their response do not disagree about its time.
    disagreement = loss - np.outer(at_best / z_score, loss.sum(axis=0))
    loss_sd = np.linalg.norm(disagreement, axis=0) / np.sqrt(1 - 1 / effective_count)
    max_loss = np.maximum(_Z_95**2 / z_score, stdtrit(effective_count - 1, 0.975) * loss_sd) / 2
    return loss.sum(axis=0) <= max_loss
