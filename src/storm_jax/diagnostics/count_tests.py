"""Chi-square tests of new counts against a model, and of total counts between durations."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter, itemgetter
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse
from scipy.special import chdtrc

from _storm_common.blocks import map_in_threads
from _storm_common.matrices import Block, replace_stored_values, to_dense
from _storm_common.memory import require_memory
from storm_jax.data.burst_sums import require_whole_counts
from storm_jax.data.experiment import Cells, Experiment, PerCell
from storm_jax.data.strata import Strata
from storm_jax.data.sums import TOTAL, compute_gene_sums
from storm_jax.diagnostics.count_distributions import (
    UNUSED_EDGE,
    BurstingDistribution,
    ChannelEdges,
    ClassProbabilities,
    Distribution,
    Sizes,
    compute_size_nodes,
)

_CLASSES_PER_CHANNEL = {1: 24, 2: 8}  # By the number of channels.
_MIN_EXPECTED_COUNT = 0.25
_MIN_EXPECTED_TABLE_COUNT = 2.0
_MIN_CELL_COUNT = 20  # With fewer, as in bulk data, the statistic is far from chi-square.
_MAX_RECURRENCE_COUNT = 20_000  # Bursting's probabilities take one step per count.
_MAX_HISTOGRAM_CLASS_COUNT = 30
_GENES_PER_CHUNK = 128

ClassCounts: TypeAlias = Float[np.ndarray, "genes classes"]


class ChiSquareResult(NamedTuple):
    """The statistic and the p-value are NaN where no degree of freedom is left."""

    statistic: Float[np.ndarray, "*tests"]
    dof: Int[np.ndarray, "*tests"]
    p_value: Float[np.ndarray, "*tests"]

    @classmethod
    def from_statistic(cls, statistic: np.ndarray, dof: np.ndarray) -> "ChiSquareResult":
        statistic = np.where(dof > 0, statistic, np.nan)
        return cls(statistic, dof.clip(0), chdtrc(dof.clip(1), statistic))


def compute_goodness_of_fit(
    experiment: Experiment, strata: Strata, fits: list[Distribution]
) -> ChiSquareResult:
    """Run the cell-specific test. The results are arrays of durations by genes."""
    size_factors = [experiment.size_factor[strata.level == level] for level in range(len(fits))]
    edges = np.stack(list(map(_choose_model_edges, fits, size_factors)), axis=1)
    observed = _count_cells_by_class(experiment, strata, attrgetter("new"), edges)
    statistic, dof = np.zeros(observed.shape[:2]), np.zeros(observed.shape[:2], dtype=int)

    def test_chunk(task: tuple[int, np.ndarray]) -> None:
        level, genes = task
        fit = jax.tree.map(itemgetter(genes), fits[level])
        size, weight = compute_size_nodes(size_factors[level], fit)
        probability, *perturbed = (
            distribution.compute_class_probabilities(edges[:, level, genes], size)
            for distribution in (fit, *fit.perturb_parameters())
        )
        directions = [weight @ (other - probability) for other in perturbed]
        statistic[level, genes], class_count = _compute_quadratic_form(
            observed[level, genes], probability, weight, directions
        )
        dof[level, genes] = class_count - fit.parameter_count

    # Genes of similar mean need similar numbers of classes and nodes.
    boundaries = range(_GENES_PER_CHUNK, experiment.n_genes, _GENES_PER_CHUNK)
    tasks = [
        (level, genes)
        for level, fit in enumerate(fits)
        if len(size_factors[level]) >= _MIN_CELL_COUNT
        for genes in np.split(fit.mean.max(axis=1).argsort(), boundaries)
    ]
    list(map_in_threads(test_chunk, tasks, "Testing genes"))
    return ChiSquareResult.from_statistic(statistic, dof)


def compare_total_distributions(experiment: Experiment, strata: Strata) -> ChiSquareResult:
    """Run Pearson's test on each gene's contingency table of total counts by duration."""
    cell_counts = np.bincount(strata.level[strata.level >= 0])
    sums = compute_gene_sums(experiment, strata)
    mean = sums.total.sum(axis=(1, 2)) / cell_counts.sum()
    mean_square = sums.products[:, :, TOTAL, 0, TOTAL, 0].sum(axis=1) / cell_counts.sum()
    half_range = 3 * np.sqrt((mean_square - mean**2).clip(0))
    edges = _compute_edges((mean - half_range).clip(0), mean + half_range, _CLASSES_PER_CHANNEL[1])
    edges = np.broadcast_to(edges, (1, len(cell_counts), *edges.shape))
    table = _count_cells_by_class(experiment, strata, attrgetter("total"), edges)

    cell_fraction = cell_counts / cell_counts.sum()
    min_expected = table.sum(axis=0) * cell_fraction.min()
    is_common = _select_common_classes(min_expected, _MIN_EXPECTED_TABLE_COUNT)
    table = np.dstack([table * is_common, (table * ~is_common).sum(axis=2)])
    expected = cell_fraction[:, None, None] * table.sum(axis=0)
    statistic = ((table - expected) ** 2 / expected.clip(1e-30)).sum(axis=(0, 2))
    return ChiSquareResult.from_statistic(statistic, is_common.sum(axis=1) * (len(cell_counts) - 1))


def compute_histogram(
    experiment: Experiment, strata: Strata, kind: str
) -> tuple[Int[np.ndarray, " edges"], Int[np.ndarray, "durations classes"]]:
    """Bin one gene's "new" or "total" counts evenly. The last class holds about the top 0.5%."""
    counts = experiment.stack_blocks(partial(_read_first_gene, kind), description="Reading counts")
    top = max(3, int(np.quantile(counts[strata.level >= 0], 0.995)) + 1)
    width = -(-top // _MAX_HISTOGRAM_CLASS_COUNT)
    edges = np.arange(width, top + width, width)
    level_edges = np.broadcast_to(edges, (1, strata.used_count, 1, len(edges)))
    return edges, _count_cells_by_class(experiment, strata, attrgetter(kind), level_edges)[:, 0]


def _read_first_gene(kind: str, cells: Cells) -> PerCell:
    return to_dense(getattr(cells, kind)[0], float)[:, 0]


def _choose_model_edges(fit: Distribution, size_factor: PerCell) -> ChannelEdges:
    """Span three standard deviations below the small cells' mean to three above the large's."""
    small, large = np.quantile(size_factor, [0.01, 0.99])
    # The square root of a count has the standard deviation sqrt(variance / mean) / 2.
    low = np.sqrt(fit.mean.T * small) - 1.5 * np.sqrt(1 + fit.excess * small)
    high = np.sqrt(fit.mean.T * large) + 1.5 * np.sqrt(1 + fit.excess * large)
    edges = _compute_edges(low.clip(0) ** 2, high**2, _CLASSES_PER_CHANNEL[len(low)])
    if isinstance(fit, BurstingDistribution):
        edges[edges > _MAX_RECURRENCE_COUNT] = UNUSED_EDGE
    return edges


def _compute_edges(low: np.ndarray, high: np.ndarray, class_count: int) -> np.ndarray:
    """Use one class per count where possible, and otherwise equal steps in the square root."""
    roots = np.linspace(np.sqrt(low), np.sqrt(high), class_count - 1, axis=-1)
    edges = np.maximum(np.floor(roots**2), np.arange(1, class_count))
    edges[..., 0] = 1
    is_used = edges <= high[..., None] + 1
    return np.where(is_used, edges.clip(max=UNUSED_EDGE), UNUSED_EDGE).astype(int)


def _compute_quadratic_form(
    observed: np.ndarray,
    probability: ClassProbabilities,
    weight: Sizes,
    directions: list[ClassCounts],
) -> tuple[Float[np.ndarray, " genes"], Int[np.ndarray, " genes"]]:
    """Return d' V^-1 d over all classes except the merged rare one, and the number of classes.

    The form is minimised over shifts of the expected counts along `directions`. That keeps it
    chi-square for any consistent parameter estimate (Dzhaparidze and Nikulin 1974).
    """
    is_common = _select_common_classes(weight @ probability, _MIN_EXPECTED_COUNT)
    class_count = is_common.sum(axis=1)
    columns = np.argsort(~is_common, axis=1, kind="stable")[:, : max(1, class_count.max())]
    is_common = np.take_along_axis(is_common, columns, axis=1)

    def select_classes(values: np.ndarray) -> np.ndarray:
        return np.take_along_axis(values, columns[:, None], axis=2) * is_common[:, None]

    probability = select_classes(probability)
    expected = weight @ probability
    diagonal = (expected + ~is_common + 1e-9)[..., None] * np.eye(columns.shape[1])
    covariance = diagonal - probability.mT @ (weight[:, None] * probability)
    vectors = select_classes(np.stack([observed, *directions], axis=1, dtype=float))
    vectors[:, 0] -= expected
    gram = vectors @ np.linalg.solve(covariance, vectors.mT)
    statistic = gram[:, 0, 0]
    if directions:
        explained = gram[:, :1, 1:] @ np.linalg.pinv(gram[:, 1:, 1:]) @ gram[:, 1:, :1]
        statistic = (statistic - explained[:, 0, 0]).clip(0)
    return statistic, class_count


def _select_common_classes(
    expected: ClassCounts, min_expected: float
) -> Bool[np.ndarray, "genes classes"]:
    """Select the classes that stay separate. The rest merge, with one more if still too rare."""
    is_common = expected >= min_expected
    is_too_rare = (expected * ~is_common).sum(axis=1) < min_expected
    rarest_common = np.where(is_common, expected, np.inf).argmin(axis=1)
    is_common[is_too_rare, rarest_common[is_too_rare]] = False
    return is_common


def _count_cells_by_class(
    experiment: Experiment,
    strata: Strata,
    get_counts: Callable[[Cells], list[Block]],
    edges: Int[np.ndarray, "channels durations genes edges"],
) -> Int[np.ndarray, "durations genes classes"]:
    """With two channels, each class is a pair of classes."""
    channel_count, level_count, gene_count, edge_count = edges.shape
    require_memory(
        64 * level_count * gene_count * (edge_count + 1) ** channel_count,
        "Counting cells by gene, duration and class",
        "Test fewer genes with genes=.",
    )
    # With these offsets all edges form one sorted list, and one search finds every class.
    offsets = 2 * UNUSED_EDGE * np.arange(level_count * gene_count).reshape(level_count, -1, 1)
    task = partial(_count_block_by_class, get_counts=get_counts, edges=edges + offsets)
    observed = experiment.sum_blocks(task, strata.level, description="Counting classes")
    cell_counts = np.bincount(strata.level[strata.level >= 0])
    observed[..., 0] = cell_counts[:, None] - observed[..., 1:].sum(axis=-1)
    return observed


def _count_block_by_class(
    cells: Cells, level: Int[np.ndarray, " cells"], get_counts: Callable, edges: np.ndarray
) -> Int[np.ndarray, "durations genes classes"]:
    """The first class is incomplete, because a sparse block does not store its zeros."""
    channel_count, level_count, gene_count, edge_count = edges.shape
    rows = np.flatnonzero(level >= 0)

    def index_level_and_gene(block: sparse.csr_array) -> np.ndarray:
        return np.repeat(level[rows] * gene_count, np.diff(block.indptr)) + block.indices

    def classify_counts(block: Block, channel_edges: np.ndarray) -> sparse.csr_array:
        block = sparse.csr_array(block[rows])
        require_whole_counts(block.data)
        index = index_level_and_gene(block)
        keys = 2 * UNUSED_EDGE * index + block.data.clip(max=UNUSED_EDGE - 1).astype(int)
        classes = channel_edges.ravel().searchsorted(keys, "right") - edge_count * index
        return replace_stored_values(block, classes)

    joint, *other_channels = map(classify_counts, get_counts(cells), edges)
    for classes in other_channels:
        joint = joint * (edge_count + 1) + classes
    shape = (level_count, gene_count, (edge_count + 1) ** channel_count)
    flat_index = index_level_and_gene(joint) * shape[-1] + joint.data
    return np.bincount(flat_index, minlength=np.prod(shape)).reshape(shape)
