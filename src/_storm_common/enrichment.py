"""Over-representation tests of gene sets."""

from collections.abc import Collection
from itertools import chain

import numpy as np
import pandas as pd

from _storm_common.errors import InputError, format_values
from _storm_common.gene_sets import GeneSets, parse_gene_sets
from _storm_common.statistics import compute_hypergeometric_tail, compute_q_values
from _storm_common.symbols import normalize_symbols


def compute_enrichment(
    query: Collection[str], universe: Collection[str], gene_sets: GeneSets
) -> pd.DataFrame:
    """Test each set for over-representation of `query` within `universe`, ignoring letter case."""
    parsed_sets = parse_gene_sets(gene_sets)
    original_names = dict(zip(normalize_symbols(universe), map(str, universe), strict=True))
    query_genes = set(normalize_symbols(query)) & original_names.keys()
    members = {
        name: matched
        for name, genes in parsed_sets.items()
        if (matched := set(normalize_symbols(genes)) & original_names.keys())
    }
    if not members:
        raise InputError(
            "Expected gene_sets to share gene names with the data. The data have "
            f"{format_values(universe, 4)}; gene_sets has "
            f"{format_values(chain(*parsed_sets.values()), 4)}."
        )
    overlaps = [
        sorted(original_names[gene] for gene in genes & query_genes) for genes in members.values()
    ]
    overlap_size = np.array([len(genes) for genes in overlaps])
    set_size = np.array([len(genes) for genes in members.values()])
    universe_size, query_size = len(original_names), len(query_genes)
    p_value = compute_hypergeometric_tail(overlap_size, universe_size, set_size, query_size)
    table = pd.DataFrame(
        {
            "gene_set": list(members),
            "overlap": overlap_size,
            "set_size": set_size,
            "fold_enrichment": overlap_size * universe_size / (set_size * max(1, query_size)),
            "p_value": p_value,
            "q_value": compute_q_values(p_value),
            "genes": [", ".join(genes) for genes in overlaps],
        }
    )
    return table.sort_values(["p_value", "gene_set"], ignore_index=True)
