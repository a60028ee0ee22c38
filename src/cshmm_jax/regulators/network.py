"""A TF-target table, matched to the modelled genes."""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy import sparse

from _storm_common.errors import InputError, format_values
from _storm_common.symbols import find_symbol_indices, normalize_symbols
from _storm_common.targets import match_targets
from cshmm_jax.model.genes import GeneSummary

MIN_TARGET_COUNT = 3
_MIN_DETECTION_RATE = 0.2
_DEEP_DATA_DENSITY = 0.3  # The fraction of nonzero values above which that rate applies in full.
# Data with this fraction of a table's TFs hold the whole transcriptome. Real sets of variable genes
# have at most 0.2 of CollecTRI's, and the shallowest real transcriptome has 0.42.
_MIN_TRANSCRIPTOME_FRACTION = 1 / 3
_COMPLEX_SUBUNITS = {"NFKB": ("NFKB1", "RELA", "REL"), "AP1": ("JUND", "JUNB", "JUN", "FOS")}


class Network(NamedTuple):
    """TFs and their targets. TFs with identical targets are indistinguishable, and form a group.

    Attributes
    ----------
    signs
        +1 where the TF activates the gene, -1 where it represses it.
    column, modelled_index
        The index of the TF's gene in the whole matrix and among the modelled genes, or -1.
        The `column` of a complex is that of its first measured subunit.
    """

    tfs: pd.Index
    genes: pd.Index
    signs: Float[sparse.csr_array, "tfs genes"]
    group: Int[np.ndarray, " tfs"]
    column: Int[np.ndarray, " tfs"]
    modelled_index: Int[np.ndarray, " tfs"]

    @classmethod
    def match(cls, edges: pd.DataFrame, modelled: pd.Index, measured: pd.Index) -> Self:
        """Keep every TF, and the edges that end in a modelled gene."""
        sources = edges["source"].drop_duplicates().to_numpy(dtype=object)
        keys, first_row = np.unique(normalize_symbols(sources), return_index=True)
        tfs = pd.Index(sources[first_row], dtype=object)
        matched_tfs, matched_signs = match_targets(edges, modelled)
        if not len(matched_tfs):
            raise InputError(
                "Expected targets among the modelled genes. The table has "
                f"{format_values(edges['target'], 4)}; var_names has {format_values(modelled, 4)}. "
                "Use the same kind of name in both."
            )
        empty_row = sparse.csr_array((1, len(modelled)))
        signs = sparse.vstack([matched_signs, empty_row], format="csr")
        signs = signs[find_symbol_indices(tfs, matched_tfs)]
        target_sets = [genes.tobytes() for genes in np.split(signs.indices, signs.indptr[1:])[:-1]]
        group = pd.factorize(np.array(target_sets, dtype=object))[0]
        column = find_symbol_indices(tfs, measured)
        for tf in np.flatnonzero(np.isin(keys, list(_COMPLEX_SUBUNITS))):
            subunits = find_symbol_indices(_COMPLEX_SUBUNITS[keys[tf]], measured)
            column[tf] = next(iter(subunits[subunits >= 0]), -1)
        return cls(tfs, modelled, signs, group, column, find_symbol_indices(tfs, modelled))

    @property
    def is_complex(self) -> Bool[np.ndarray, " tfs"]:
        return np.isin(normalize_symbols(self.tfs), list(_COMPLEX_SUBUNITS))

    @property
    def target_counts(self) -> Int[np.ndarray, " tfs"]:
        return np.diff(self.signs.indptr)

    @property
    def regulator_counts(self) -> Int[np.ndarray, " genes"]:
        return np.bincount(self.signs.indices, minlength=self.signs.shape[1])

    @property
    def is_testable(self) -> Bool[np.ndarray, " tfs"]:
        """One TF of each group that has `MIN_TARGET_COUNT` targets."""
        return self.select_candidates(np.ones((1, len(self.tfs)), dtype=bool))[0]

    def mark_expressed(
        self, detected: Bool[np.ndarray, "rows measured"]
    ) -> Bool[np.ndarray, "rows tfs"]:
        """Extend `detected` to all TFs.

        A gene that is absent from a transcriptome was filtered out as silent. In a panel or a set
        of variable genes, its absence is no evidence, and the TF counts as expressed.
        """
        is_transcriptome = np.mean(self.column >= 0) >= _MIN_TRANSCRIPTOME_FRACTION
        expressed = np.full((len(detected), len(self.tfs)), not is_transcriptome)
        expressed[:, self.column >= 0] = detected
        return expressed

    def select_candidates(
        self, expressed: Bool[np.ndarray, "rows tfs"]
    ) -> Bool[np.ndarray, "rows tfs"]:
        """Select one expressed TF of each group with enough targets, preferring measured TFs."""
        measured_first = np.argsort(self.column < 0, kind="stable")
        candidates = np.zeros_like(expressed)
        for row, eligible in enumerate(expressed & (self.target_counts >= MIN_TARGET_COUNT)):
            tfs = measured_first[eligible[measured_first]]
            _, first_of_group = np.unique(self.group[tfs], return_index=True)
            candidates[row, tfs[first_of_group]] = True
        return candidates

    def describe_tfs(
        self, tf: Int[np.ndarray, " rows"], expressed: Bool[np.ndarray, "#rows tfs"]
    ) -> dict[str, np.ndarray]:
        """Build the columns of every table of TFs. `same_targets` names the rest of the group."""
        in_group = expressed & (self.group == self.group[tf, None]) & (self.target_counts > 0)
        in_group[np.arange(len(tf)), tf] = False
        return {
            "tf": self.tfs[tf].to_numpy(),
            "n_targets": self.target_counts[tf],
            "measured": self.column[tf] >= 0,
            "same_targets": np.array([", ".join(self.tfs[row]) for row in in_group], dtype=object),
        }

    def get_targets(
        self, tf: int
    ) -> tuple[Int[np.ndarray, " targets"], Float[np.ndarray, " targets"]]:
        """Get the genes that one TF regulates, and the sign of each edge."""
        entries = slice(self.signs.indptr[tf], self.signs.indptr[tf + 1])
        return self.signs.indices[entries], self.signs.data[entries]

    def to_edges(self) -> pd.DataFrame:
        """Build the table that `match` would convert to this network.

        A TF with no modelled target is kept by an edge to itself of weight 0.
        """
        entries, isolated = self.signs.tocoo(), self.tfs[self.target_counts == 0]
        columns = {
            "source": self.tfs[entries.row].append(isolated),
            "target": self.genes[entries.col].append(isolated),
            "weight": np.append(entries.data, np.zeros(len(isolated))),
        }
        return pd.DataFrame(columns)


def compute_min_detection_rate(summary: GeneSummary) -> float:
    """Compute the fraction of cells that must express a TF: lower in sparse data, 0 if centred."""
    if summary.negative:
        return 0.0
    density = summary.nonzero / (summary.n_cells * np.count_nonzero(summary.squares))
    return _MIN_DETECTION_RATE * min(1.0, float(density) / _DEEP_DATA_DENSITY)
