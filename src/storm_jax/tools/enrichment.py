"""Gene set enrichment among the genes with high or low rates."""

from itertools import chain

import anndata as ad
import pandas as pd

from _storm_common.annotations import select_matching_names
from _storm_common.enrichment import compute_enrichment
from _storm_common.errors import InputError, format_values, require_choice
from _storm_common.gene_sets import GeneSets, parse_gene_sets
from storm_jax.tools.record import get_selected_mask, read_rates

_RATE_NAMES = ("gamma", "gamma_s", "beta", "alpha", "p_off")


def enrich(
    adata: ad.AnnData,
    gene_sets: GeneSets,
    *,
    rate: str = "gamma",
    side: str = "high",
    share: float = 0.5,
    universe: str = "selected",
    gene_symbols: str | None = None,
    key: str = "storm",
) -> pd.DataFrame:
    """Find gene sets that are enriched among the selected genes with a high or a low rate.

    Parameters
    ----------
    adata
        An AnnData after `fit`. Its selected genes are those with well-determined rates.
    gene_sets
        The path of a GMT file, a dict of gene names by set, or a table with the columns `source`
        (the set) and `target` (the gene), as decoupler returns. Letter case is ignored.
    rate
        "gamma", "alpha", or, depending on the model, "beta", "gamma_s" or "p_off".
    side
        "high" or "low".
    share
        The fraction of the selected genes to test, counted from `side`.
    universe
        The background genes. "selected" tests the rate alone. "fitted" also detects sets whose
        genes are merely well determined, as abundant genes tend to be.
    gene_symbols
        A column of `var` with the names that the sets use. Common columns such as `gene_name` are
        detected automatically.
    key
        The key of the fit.

    Returns
    -------
    A row per set, sorted by significance: `gene_set`, `overlap`, `set_size` (within the universe),
    `fold_enrichment`, the hypergeometric `p_value`, the Benjamini-Hochberg `q_value`, and the
    `genes` in the overlap.
    """
    rates = read_rates(adata, key)
    require_choice("rate, for this fit,", rate, [name for name in _RATE_NAMES if name in rates])
    require_choice("side", side, ("high", "low"))
    require_choice("universe", universe, ("selected", "fitted"))
    if not 0 < share <= 1:
        raise InputError(f"Expected share above 0 and at most 1; got {share}.")
    if gene_symbols is not None and gene_symbols not in adata.var:
        raise InputError(
            "Expected gene_symbols to be a column of var, which has "
            f"{format_values(adata.var, 20)}; got {gene_symbols!r}."
        )
    parsed_sets = parse_gene_sets(gene_sets)
    if gene_symbols is None:
        names = select_matching_names(adata, chain(*parsed_sets.values()))
    else:
        names = pd.Index(adata.var[gene_symbols])
    values = rates[rate].set_axis(names)
    selected = values[get_selected_mask(rates) & names.notna()]
    if selected.empty:
        raise InputError(f"Expected selected genes with names; the fit with key={key!r} has none.")
    # Tied genes, such as those at a bound, share a rank and are included or excluded together.
    is_query = selected.rank(ascending=side == "low", pct=True) <= share
    background = selected if universe == "selected" else values[names.notna()].dropna()
    return compute_enrichment(selected.index[is_query], background.index, parsed_sets)
