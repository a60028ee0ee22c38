"""`storm.estimate`: the fits that `tl.fit` runs, on arrays and differentiably."""

import enum
from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from typing import Any, Generic, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy import sparse

from _storm_common.errors import InputError
from storm_jax.data.strata import Design
from storm_jax.data.sums import Sums
from storm_jax.estimators.custom_counts import (
    GeneCounts,
    LikelihoodMaximum,
    compute_cell_log_probs,
    maximize_likelihood,
    replace_parameters,
    require_likelihood,
)
from storm_jax.estimators.steady_state import SteadyState, Transient
from storm_jax.models.channels import stack_channels

Model = TypeVar("Model")
_MAX_BATCH_SIZE = 256


class Status(enum.IntEnum):
    """A gene's outcome: `OK`, `AT_BOUND`, `NOT_CONVERGED`, `NO_COUNTS` or `UNDETERMINED`.

    `UNDETERMINED` means that other parameter values fit equally well. The members are the integers
    0 to 4, so that they pass through `jit` and `vmap`.
    """

    OK = 0
    AT_BOUND = 1
    NOT_CONVERGED = 2
    NO_COUNTS = 3
    UNDETERMINED = 4


class Result(eqx.Module, Generic[Model]):
    """What `estimate` returns. It unpacks as `model, status, log_likelihood`."""

    model: Model
    status: Int[Array, " *genes"]
    log_likelihood: Float[Array, " *genes"]
    standard_error: Model
    """The model with each fitted field replaced by its standard error."""

    def __iter__(self) -> Iterator[Any]:
        return iter((self.model, self.status, self.log_likelihood))


def estimate(
    start: Model,
    counts: Any,
    duration: Any,
    size_factor: Any = 1.0,
    total: Any = None,
) -> Result[Model]:
    """Fit each gene by maximum likelihood, differentiably.

    Derivatives in the counts, durations, size factors and any field that is held fixed come from
    implicit differentiation at the optimum, in forward or reverse mode. The arithmetic follows
    the input, so enable `jax_enable_x64` for more than about three digits.

    Parameters
    ----------
    start
        An equinox module with `log_prob(counts, duration, size_factor)` and `bounds`, a mapping
        from the name of each field to fit to its `(low, high)`. Those fields hold one value, or
        one for each gene. Any other field is held fixed. It may have a value for each gene, for
        each cell, or for both; with as many cells as genes, say which by the shape `(1, genes)`
        or `(cells, 1)`.
    counts
        New counts, dense or sparse: cells by genes, or one gene's cells.
        For `Splicing`, the pair `(ul, sl)`.
    duration, size_factor
        One number, or one for each cell.
    total
        Total counts, laid out as `counts`. Old RNA then counts too, taken to be at steady state,
        and one duration is enough.

    Returns
    -------
    The fitted `model`, each gene's `Status` and `log_likelihood`, and `standard_error`, which
    has the model's fields. Standard errors allow for overdispersion.
    """
    require_likelihood(start)
    counts, total = jax.tree.map(_convert_to_dense, (counts, total))
    count_shapes, total_shapes = (
        [leaf.shape for leaf in jax.tree.leaves(tree)] for tree in (counts, total)
    )
    if total is not None and count_shapes != total_shapes:
        raise InputError(
            f"Expected total in the shape of counts, {count_shapes}; got {total_shapes}."
        )
    cell_count = count_shapes[0][0]
    duration = _broadcast_to_cells(duration, "duration", cell_count)
    size_factor = _broadcast_to_cells(size_factor, "size_factor", cell_count)
    # A traced duration has a derivative for each cell, so each cell is then a stratum.
    durations: Any = duration
    stratum = np.arange(cell_count)
    if not isinstance(duration, jax.Array):
        durations, stratum = np.unique(duration, return_inverse=True)
    with jax.default_matmul_precision("highest"):
        return _estimate_genes(start, counts, total, durations, stratum, size_factor)


@eqx.filter_jit
def _estimate_genes(
    start: Any, new: Any, total: Any, durations: Any, stratum: Any, size_factor: Any
) -> Result:
    cell_count, *gene_shape = jax.tree.leaves(new)[0].shape
    arrays = (new, total, durations, size_factor)
    dtype = jnp.result_type(float, *jax.tree.leaves(arrays))
    new, total, durations, size_factor = jax.tree.map(lambda array: array.astype(dtype).T, arrays)
    fit_gene = partial(_estimate_gene, durations, stratum, size_factor)
    parameters = [jnp.asarray(getattr(start, name), dtype) for name in start.bounds]

    if gene_shape:
        parameters = [jnp.broadcast_to(value, (1, *gene_shape)) for value in parameters]
        gene_fields, shared_fields = _partition_fields(
            replace_parameters(start, parameters), cell_count, gene_shape[0], dtype
        )
        values, status, log_likelihood, errors = jax.lax.map(
            lambda gene: fit_gene(eqx.combine(gene[0], shared_fields), *gene[1:]),
            (gene_fields, new, total),
            batch_size=_choose_batch_size(gene_shape[0]),
        )
    else:
        model = replace_parameters(start, parameters)
        values, status, log_likelihood, errors = fit_gene(model, new, total)
    model, standard_error = (replace_parameters(start, array.T) for array in (values, errors))
    return Result(model, status, log_likelihood, standard_error)


def _estimate_gene(
    durations: Array, stratum: Array, size_factor: Array, model: Any, new: Any, total: Any
) -> tuple[Array, Array, Array, Array]:
    """The parameters of one gene, its status, its log-likelihood and the standard errors."""
    counts = GeneCounts(new, None if total is None else jax.tree.map(jnp.subtract, total, new))
    cell_design = _build_pulse_design(durations[stratum])
    if type(model) in Transient.supported_kinetics:
        maximum = _maximize_from_sums(model, new, total, durations, stratum, size_factor)
    else:
        maximum = maximize_likelihood(model, counts, cell_design, size_factor)
    conditions = {
        Status.NO_COUNTS: sum(leaf.sum() for leaf in jax.tree.leaves((new, total))) == 0,
        Status.UNDETERMINED: ~maximum.determined,
        Status.NOT_CONVERGED: ~maximum.converged,
        Status.AT_BOUND: maximum.at_bound,
    }
    status = jnp.select(list(conditions.values()), list(conditions), Status.OK)
    fitted_model = replace_parameters(model, maximum.values)
    log_likelihood = compute_cell_log_probs(fitted_model, counts, cell_design, size_factor).sum()
    errors = jnp.where(maximum.determined, maximum.standard_error, jnp.inf)
    return maximum.values, status, log_likelihood, errors


def _build_pulse_design(durations: Array) -> Design:
    return Design(durations, jnp.zeros_like(durations), jnp.zeros_like(durations))


def _maximize_from_sums(
    model: Any, new: Any, total: Any, durations: Array, stratum: Array, size_factor: Array
) -> LikelihoodMaximum:
    """Fit a built-in Poisson model by the regression that `tl.fit` runs."""
    estimator = (Transient if total is None else SteadyState)(type(model))
    new = stack_channels(new)
    total = new if total is None else stack_channels(total)
    cell_values = jnp.stack([new, total, jnp.broadcast_to(size_factor[:, None], new.shape)], axis=1)
    cell_products = cell_values[..., None, None] * cell_values[:, None, None]
    values, products = (
        jax.ops.segment_sum(array, stratum, len(durations))[None]
        for array in (cell_values, cell_products)
    )
    sums = Sums(values, products, jnp.zeros(1, new.dtype), jnp.full(1, len(new), new.dtype))
    fit = jax.tree.map(itemgetter(0), estimator.estimate(_build_pulse_design(durations), sums))

    rates = jnp.exp(jnp.stack([fit.rates[name].value for name in model.bounds]))
    errors = rates * jnp.sqrt(jnp.stack([fit.rates[name].variance for name in model.bounds]))
    has_several_durations = ((durations > 0) & (durations < durations.max())).any()
    determined = (durations.max() > 0) & (has_several_durations | estimator.reads_old)
    return LikelihoodMaximum(rates, errors, fit.converged, fit.at_bound, determined)


def _partition_fields(model: Any, cell_count: int, gene_count: int, dtype: Any) -> tuple[Any, Any]:
    """The fields that differ between genes, with genes on the first axis, and the others."""

    def is_per_gene(field: Any) -> bool:
        shape = field.shape if eqx.is_array(field) else ()
        if shape == (gene_count,) == (cell_count,) and gene_count > 1:
            raise InputError(
                f"Expected to know whether a field of shape {shape} is per gene or per cell, as "
                f"there are {cell_count} of each. Give it the shape (1, {gene_count}) or "
                f"({cell_count}, 1)."
            )
        return shape in [(gene_count,), (1, gene_count), (cell_count, gene_count)]

    def move_genes_first(field: Array) -> Array:
        field = field.astype(dtype) if eqx.is_inexact_array(field) else field
        return field[0] if field.shape == (1, gene_count) else field.T

    def drop_gene_axis(field: Any) -> Any:
        return field[:, 0] if eqx.is_array(field) and field.shape == (cell_count, 1) else field

    gene_fields, shared_fields = eqx.partition(model, is_per_gene)
    return jax.tree.map(move_genes_first, gene_fields), jax.tree.map(drop_gene_axis, shared_fields)


def _convert_to_dense(counts: Any) -> Array:
    return jnp.asarray(counts.toarray() if sparse.issparse(counts) else counts)


def _broadcast_to_cells(value: Any, name: str, cell_count: int) -> Any:
    """A tracer stays one. Any other value becomes a NumPy array."""
    xp = jnp if isinstance(value, jax.core.Tracer) else np
    value = xp.asarray(value)
    if value.size not in (1, cell_count):
        raise InputError(
            f"Expected {name} to have one value, or one for each of the {cell_count} rows of "
            f"counts, which are cells by genes; got {value.size}."
        )
    return xp.broadcast_to(value.ravel(), cell_count)


def _choose_batch_size(gene_count: int) -> int:
    """A size that bounds memory. A divisor is preferred, since a remainder is compiled again."""
    divisor = max(size for size in range(1, _MAX_BATCH_SIZE + 1) if gene_count % size == 0)
    return divisor if divisor >= min(gene_count, 8) else _MAX_BATCH_SIZE
