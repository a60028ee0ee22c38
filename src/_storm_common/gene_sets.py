"""Gene sets, from a GMT file, a mapping or a table."""

from collections.abc import Collection, Mapping
from typing import TypeAlias

import pandas as pd

from _storm_common.errors import InputError, format_values
from _storm_common.paths import PathLike
from _storm_common.tables import find_column, read_fields

GeneSets: TypeAlias = PathLike | Mapping[str, Collection[str]] | pd.DataFrame
_SET_COLUMNS = ("source", "geneset", "gs_name", "term", "pathway", "set")
_GENE_COLUMNS = ("target", "genesymbol", "gene", "symbol")


def read_gmt(path: PathLike) -> dict[str, list[str]]:
    """Read gene sets from a GMT file: in each row a name, a description, then the genes."""
    sets: dict[str, list[str]] = {}
    for row in read_fields(path):
        genes = [gene for gene in row[2:] if gene]
        if not genes or sets.setdefault(row[0], genes) != genes:
            raise InputError(
                f"Expected each row of {path} to hold a unique name, a description and genes, "
                f"separated by tabs; the row starting {row[0][:60]!r} does not."
            )
    return sets


def parse_gene_sets(gene_sets: GeneSets) -> dict[str, list[str]]:
    """List the genes of each set. A table has a row per set and gene, as decoupler's do."""
    if isinstance(gene_sets, pd.DataFrame):
        names, genes = find_column(gene_sets, _SET_COLUMNS), find_column(gene_sets, _GENE_COLUMNS)
        if names is None or genes is None:
            raise InputError(
                "Expected a table of gene sets to have the columns 'source' (the set) and "
                f"'target' (the gene); got {format_values(gene_sets.columns)}."
            )
        gene_sets = dict(iter(genes.groupby(names.to_numpy(), sort=False)))
    elif not isinstance(gene_sets, Mapping):
        return read_gmt(gene_sets)
    return {str(name): _list_genes(genes) for name, genes in gene_sets.items()}


def _list_genes(genes: Collection[str]) -> list[str]:
    return [genes] if isinstance(genes, str) else [str(gene) for gene in genes if pd.notna(gene)]
