"""Trace cells back to earlier states, to estimate how each gene's total changed during labeling.

Each cell has two Poisson posteriors over the reference states: a past one from its old counts, and
a present one from its totals, decayed alike so that both are equally sharp. The past posterior
depends on the decay rates and the rates on it, so the two are iterated to a fixed point.

Only a posterior's normalising term depends strongly on the rates. So the costly product of counts
and log means is computed once, at the steady state's rates, and the iterations are cheap.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from _storm_common.blocks import round_up_size
from _storm_common.compiling import jit_full_precision
from _storm_common.solver import iterate_to_convergence
from storm_jax.data.labeling import MAD_TO_SD, MAX_CELL_Z_SCORE
from storm_jax.data.states import CLUSTER_COUNT, Landmarks
from storm_jax.data.strata import Design
from storm_jax.data.sums import EXPOSURE
from storm_jax.estimators.regression import LOG_BOUNDS, Regression
from storm_jax.estimators.uncertainty import invert_information
from storm_jax.models.channels import Kinetics, build_model, compute_old_mean
from storm_jax.models.poisson import clip_to_positive

Totals: TypeAlias = Float[Any, "genes strata channels"]
Survival: TypeAlias = Float[Array, "strata source channels genes"]
"""The fraction of a source channel's RNA that is in each channel one duration later."""

_BATCH_SIZE, _BATCH_PADDING = 128, 96
_MAX_ITERATIONS = 16
_TOLERANCE = 0.1
"""The root mean square change of the rates, in standard errors, at which they have converged."""
_CLUSTER_RATE_ERROR = 0.1
"""A relative error of each cluster's decay rate, which keeps the deepest genes from dominating."""
_GAIN_PRIOR_SD, _GAIN_BOUNDS = 0.3, (0.5, 1.5)


class Batches(NamedTuple):
    """The cells to trace, in batches that share a stratum and one half of the states."""

    rows: Int[Any, "batches rows"]
    """Padded with -1."""
    stratum: Int[Any, " batches"]
    half: Int[Any, " batches"]

    @classmethod
    def from_strata(cls, stratum: Int[np.ndarray, " sample"]) -> "Batches":
        """Assign each cell to the other half's states, which are free of its own noise.

        A cell in stratum -1 is not traced.
        """
        code = np.where(stratum >= 0, 2 * stratum + 1 - np.arange(len(stratum)) % 2, -1)
        parts: list[np.ndarray] = []
        for value in np.unique(code[code >= 0]):
            cells = np.flatnonzero(code == value)
            parts += np.array_split(cells, -(-len(cells) // _BATCH_SIZE))
        rows = np.full((round_up_size(len(parts), _BATCH_PADDING), _BATCH_SIZE), -1, np.int32)
        for row, part in zip(rows, parts, strict=False):
            row[: len(part)] = part
        return cls(rows, *np.divmod(code[rows[:, 0]].clip(0).astype(np.int32), 2))

    def map_batches(self, function: Callable, *arrays: Any) -> Any:
        """Stack `function(batch, *rows of arrays)`, with zeros and no work for padding."""

        def run_batch(inputs: tuple) -> Any:
            zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *inputs))
            return jax.lax.cond(inputs[0].rows[0] >= 0, function, lambda *_: zeros, *inputs)

        return jax.lax.map(run_batch, (self, *arrays))

    def sum_batches(self, values: Array, stratum_count: int) -> Array:
        """From a leading axis of batches to axes of halves and strata."""
        sums = jnp.zeros((2, stratum_count, *values.shape[1:]), values.dtype)
        return sums.at[self.half, self.stratum].add(values)


class ClusterRates(NamedTuple):
    """How much faster than at its fitted rates a gene's old RNA seems to decay in each cluster.

    The rates are centred over the clusters, and are given for each half of the sample.
    """

    observed: Float[Any, "2 clusters genes"]
    """If the totals had not changed."""
    explained: Float[Any, "2 clusters genes"]
    """The part that the past states account for."""
    precision: Float[Any, "clusters genes"]
    """Of the mean of both halves of `observed`, under Poisson noise."""


class Trace(NamedTuple):
    """The states of the cells when labeling began, and now."""

    then: Float[Any, "2 states strata"]
    """The summed size factors of the included cells in each state, when labeling began."""
    now: Float[Any, "2 states strata"]
    is_included: Bool[Any, " padded_sample"]
    """False for a cell whose past is none of the states, such as one of the earliest."""
    gain: Float[Any, ""]
    """The exponent that corrects the states' change of totals for its attenuation by noise."""
    growth_rates: Float[Any, "2 genes"]
    """Each gene's mean relative change per hour, in each half of the sample."""
    log_rates: Float[Any, "genes rates"]
    clusters: ClusterRates
    converged: Bool[Any, ""]


class _Scores(NamedTuple):
    """What the iterations need of the counts. Arrays have a leading axis of batches."""

    past: Float[Array, "*batches rows states"]
    """The log-likelihood of the old counts, without its normalising term."""
    membership: Float[Array, "*batches rows clusters"]
    """1 for an included cell's cluster."""
    now: Float[Array, "*batches clusters states"]
    counts: Float[Array, "*batches 2 clusters channels genes"]
    """The new and the total counts of the included cells."""


def compute_total_ratio(past: Any, present: Any, gain: Any = 1.0) -> Any:
    """Past over present totals, drawn to 1 where the states hold only about one count."""
    return ((past + 1) / (present + 1)) ** gain


@partial(jit_full_precision, static_argnums=0)
def trace_cells(
    regression: Regression,
    design: Design,
    landmarks: Landmarks,
    batches: Batches,
    values: Float[Array, "genes strata kinds channels"],
    log_steady: Float[Array, "genes rates"],
) -> Trace:
    """From the landmarks' summed `values`, and their rates at steady state."""
    dtype, stratum_count = landmarks.total.dtype, values.shape[1]
    design, values, log_steady = jax.tree.map(
        lambda array: jnp.asarray(array, dtype), (design, values, log_steady)
    )
    survival = _compute_survival(regression.kinetics, design, log_steady)
    surviving = survival.sum(axis=1)
    # Correcting for missed labels adds noise, which swamps the genes with little old RNA.
    label_noise = (1 / design.labeling.efficiency - 1) * (1 - surviving).clip(0)
    weight = surviving / (surviving + label_noise)

    scores = batches.map_batches(partial(_score_batch, design, landmarks, survival, weight))
    now, counts = (batches.sum_batches(x, stratum_count) for x in (scores.now, scores.counts))
    present = jnp.einsum("hskm,hmcg->hskcg", now, landmarks.states)
    included_values = _replace_counts(values, counts)
    is_gene = landmarks.states.any(axis=(0, 1, 2))

    def update_rates(trace: Trace) -> tuple[Trace, Array]:
        survival = _compute_survival(regression.kinetics, design, trace.log_rates)
        then = _locate_past(landmarks, batches, scores, survival, weight)
        past = jnp.einsum("hskm,hmcg->hskcg", then, landmarks.states)
        clusters = _compare_clusters(design, survival, counts, compute_total_ratio(past, present))
        gain = _estimate_gain(clusters, trace.log_rates)
        change = compute_total_ratio(past.sum(axis=(0, 2)), present.sum(axis=(0, 2)), gain)
        log_rates, information = jax.vmap(partial(_step_rates, regression, design))(
            trace.log_rates, included_values, jnp.moveaxis(change, -1, 0), log_steady
        )
        squared_steps = (information * (log_rates - trace.log_rates) ** 2).sum(axis=1)
        trace = trace._replace(
            then=then.sum(axis=2).swapaxes(1, 2),
            gain=gain,
            growth_rates=gain * _compute_growth_rates(design, past, present),
            log_rates=log_rates,
            clusters=clusters,
        )
        return trace, jnp.sqrt(jnp.mean(squared_steps, where=is_gene))

    by_state = now.sum(axis=2).swapaxes(1, 2)
    by_cluster = jnp.zeros((2, CLUSTER_COUNT, len(log_steady)), dtype)
    is_included = jnp.zeros(len(landmarks.total), bool)
    initial = Trace(
        then=by_state,
        now=by_state,
        is_included=is_included.at[batches.rows].max(scores.membership.any(axis=-1)),
        gain=jnp.ones((), dtype),
        growth_rates=by_cluster[:, 0],
        log_rates=log_steady,
        clusters=ClusterRates(by_cluster, by_cluster, by_cluster[0]),
        converged=jnp.array(False),
    )
    result = iterate_to_convergence(
        update_rates, initial, tolerance=_TOLERANCE, max_iterations=_MAX_ITERATIONS
    )
    return result.state._replace(converged=result.converged)


def _compute_survival(
    kinetics: Kinetics, design: Design, log_rates: Float[Array, "genes rates"]
) -> Survival:
    def compute_gene_survival(gene_log_rates: Array) -> Array:
        source = jnp.eye(gene_log_rates.size, dtype=gene_log_rates.dtype)
        model = build_model(kinetics, jnp.exp(gene_log_rates))
        return compute_old_mean(model, source, design.since_label[:, None]).clip(1e-12)

    return jax.vmap(compute_gene_survival, out_axes=-1)(log_rates)


def _apply_decay(expression: Array, survival: Array) -> Array:
    """Both end in axes of channels and genes, which `survival` precedes by one of sources."""
    return (expression[..., None, :] * survival).sum(axis=-3)


def _center_states(states: Float[Array, "states channels genes"]) -> tuple[Array, Array]:
    """The mean over the states that are not padding, and the mask of those."""
    is_state = states.any(axis=(1, 2))
    return states.sum(axis=0) / is_state.sum(), is_state


def _score_batch(
    design: Design, landmarks: Landmarks, survival: Survival, weight: Array, batch: Batches
) -> _Scores:
    rows, is_cell = batch.rows, batch.rows >= 0
    survival, weight = survival[batch.stratum], weight[batch.stratum]
    new, total, size_factor = (array[rows] for array in landmarks[:3])
    old, decayed = total - new / design.labeling.efficiency, _apply_decay(total, survival)
    counts = (weight * jnp.stack([old, decayed])).reshape(2, len(rows), -1)

    means = _apply_decay(landmarks.states[batch.half], survival)
    typical, is_state = _center_states(means)
    # Relative to the typical state, float32 is precise enough.
    log_ratio = jnp.log((means + 1e-15) / (typical + 1e-15)).reshape(len(means), -1)
    scores = jnp.where(is_state, counts @ log_ratio.T, -jnp.inf)
    excess = (weight * (means - typical)).sum(axis=(1, 2))
    posteriors = jax.nn.softmax(scores - size_factor[:, None] * excess, axis=-1)

    observed = counts.sum(axis=-1)
    predicted = size_factor * (posteriors @ excess + (weight * typical).sum())
    # A size factor need not follow a cell's depth, and depth is no sign of its past.
    depth = (observed[1] + 1) / (predicted[1] + 1)
    is_included = _select_inliers(observed[0], depth * predicted[0], is_cell)
    membership = is_included[:, None] * jax.nn.one_hot(
        landmarks.cluster[rows], CLUSTER_COUNT, dtype=total.dtype
    )
    now = membership.T @ (size_factor[:, None] * posteriors[1])
    sums = jnp.stack([jnp.tensordot(membership.T, array, 1) for array in (new, total)])
    return _Scores(scores[0], membership, now, sums)


def _select_inliers(
    observed: Float[Array, " rows"], expected: Float[Array, " rows"], is_cell: Bool[Array, " rows"]
) -> Bool[Array, " rows"]:
    """False for a cell with far more or less old RNA than its posterior over states predicts."""

    def compute_median(values: Array) -> Array:
        return jnp.sort(jnp.where(is_cell, values, jnp.inf))[is_cell.sum() // 2]

    residual = jax.lax.stop_gradient((observed - expected) / jnp.sqrt(expected + 1))
    deviation = jnp.abs(residual - compute_median(residual))
    scale = jnp.maximum(1, MAD_TO_SD * compute_median(deviation))
    return is_cell & (deviation <= MAX_CELL_Z_SCORE * scale)


def _locate_past(
    landmarks: Landmarks, batches: Batches, scores: _Scores, survival: Survival, weight: Array
) -> Float[Array, "2 strata clusters states"]:
    """The included cells' size factors, summed by their posterior over past states."""
    typical, _ = jax.vmap(_center_states)(landmarks.states)
    by_source = (survival * weight[:, None]).sum(axis=2)
    excess = jnp.einsum("hmcg,scg->hsm", landmarks.states - typical[:, None], by_source)

    def locate_batch(batch: Batches, past_scores: Array, membership: Array) -> Array:
        size_factor = landmarks.size_factor[batch.rows, None]
        posterior = jax.nn.softmax(past_scores - size_factor * excess[batch.half, batch.stratum])
        return membership.T @ (size_factor * posterior)

    by_batch = batches.map_batches(locate_batch, scores.past, scores.membership)
    return batches.sum_batches(by_batch, len(survival))


def _replace_counts(values: Array, counts: Array) -> Float[Array, "genes strata kinds channels"]:
    """The sums of the included cells in each stratum that is traced, and of all in the others."""
    included = jnp.moveaxis(counts.sum(axis=(0, 3)), -1, 0)
    is_traced = included.any(axis=(0, 2, 3))[:, None, None]
    return values.at[:, :, :EXPOSURE].set(jnp.where(is_traced, included, values[:, :, :EXPOSURE]))


def _compare_clusters(
    design: Design, survival: Survival, counts: Array, total_ratio: Array
) -> ClusterRates:
    """`counts` and `total_ratio` have leading axes of halves and strata."""
    efficiency, (new, total) = design.labeling.efficiency, jnp.unstack(counts, axis=2)
    expected, expected_with_past = (
        _apply_decay(past, survival[:, None]).sum(axis=3) for past in (total, total_ratio * total)
    )
    new, total = new.sum(axis=3), total.sum(axis=3)
    slope = clip_to_positive((design.since_label[:, None, None] * expected).sum(axis=1))
    observed = (expected - (total - new / efficiency)).sum(axis=1) / slope
    explained = (expected - expected_with_past).sum(axis=1) / slope
    variance = (jnp.maximum(new, efficiency * (total - expected)).sum(axis=1) + 1) / efficiency**2
    precision = 4 / (variance / slope**2).sum(axis=0)
    weight = precision / precision.sum(axis=0)
    observed, explained = (
        x - (weight * x).sum(axis=1, keepdims=True) for x in (observed, explained)
    )
    return ClusterRates(observed, explained, precision)


def _estimate_gain(clusters: ClusterRates, log_rates: Array) -> Float[Array, ""]:
    """The slope of the observed on the explained rates, shrunk towards 1.

    Each half's states are noisy, which would bias an ordinary regression towards zero. So the other
    half serves as an instrumental variable.
    """
    observed, explained, precision = clusters
    weight = precision / (1 + precision * (_CLUSTER_RATE_ERROR * jnp.exp(log_rates.min(1))) ** 2)
    covariance = (weight * observed * explained[::-1]).sum(axis=(0, 1)) / 2
    variance = (weight * explained[0] * explained[1]).sum(axis=0)
    # This is Bayes' rule for an estimate of 1 + excess / signal, with variance noise / signal ** 2.
    signal, excess = variance.sum().clip(0), (covariance - variance).sum()
    noise = clip_to_positive(((covariance - variance) ** 2).sum())
    return (1 + signal * excess / (signal**2 + noise / _GAIN_PRIOR_SD**2)).clip(*_GAIN_BOUNDS)


def _compute_growth_rates(design: Design, past: Array, present: Array) -> Float[Array, "2 genes"]:
    """From totals with axes of halves, strata, clusters, channels and genes."""
    amount = (design.since_label[:, None] * present.sum(axis=(2, 3))).sum(axis=1)
    return (present - past).sum(axis=(1, 2, 3)) / clip_to_positive(amount)


def _step_rates(
    regression: Regression,
    design: Design,
    log_rates: Float[Array, " rates"],
    values: Array,
    change: Array,
    log_steady: Float[Array, " rates"],
) -> tuple[Float[Array, " rates"], Float[Array, " rates"]]:
    """One step of Fisher scoring for one gene, and the information about each log rate."""

    def compute_expected(log_rates: Array) -> tuple[Array, Any]:
        terms = regression.compute_terms(log_rates, design, values, (change, log_steady))
        return terms.expected.ravel(), terms

    slopes, terms = jax.jacfwd(compute_expected, has_aux=True)(log_rates)
    weighted_slopes = slopes.T * (terms.weight / clip_to_positive(terms.expected)).ravel()
    information = weighted_slopes @ slopes
    step = (
        invert_information(information)
        @ weighted_slopes
        @ (terms.observed - terms.expected).ravel()
    )
    # The step is taken in the rates themselves, which can then leave a value near zero at once.
    log_rates += jnp.log1p(step.clip(-0.8, 100))
    return log_rates.clip(*LOG_BOUNDS.tolist()), jnp.diag(information)
