"""Tables of each read's thymines and conversions: cB tables, and dynast's counts."""

from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd

from _storm_common.errors import InputError
from _storm_common.tables import Header, read_header
from storm_jax.io.conversions import Reads, add_conversion_reads
from storm_jax.io.formats.columns import (
    find_header_name,
    read_columns,
    require_counts,
    require_names,
    require_rows,
)
from storm_jax.io.formats.fractions import (
    drop_unassigned_rows,
    encode_names,
    select_feature_column,
)

_DYNAST_FILE_PATTERNS = ("counts_TC.csv", "counts_TC.csv.gz")


def is_cb_table(header: Header) -> bool:
    return find_header_name(header, ["TC", "nT"]) is not None


def is_dynast_table(header: Header) -> bool:
    return all(find_header_name(header, [name]) for name in ("barcode", "GX"))


def find_dynast_files(directory: Path) -> list[Path]:
    """Find the counts of one run of `dynast count`, or else of one run per subdirectory."""
    for prefix in ("", "*/"):
        paths = [path for name in _DYNAST_FILE_PATTERNS for path in directory.glob(prefix + name)]
        if paths:
            return sorted({path.parent: path for path in paths}.values())
    return []


def read_cb_table(path: Path, features: str | None) -> ad.AnnData:
    """Each row stands for `n` reads of one sample and feature, with `nT` and `TC` each."""
    feature_column = select_feature_column(read_header(path), features)
    table = read_columns(path, ["sample", feature_column], ["TC", "nT", "n"])
    require_names(table, ["sample"], path)
    require_counts(table, ["TC", "nT", "n"], path)
    require_rows(table, "TC", table["TC"] <= table["nT"], "at most nT", path)
    table = drop_unassigned_rows(table, feature_column, path)
    sample_index, samples = encode_names(table["sample"])
    gene_index, genes = encode_names(table[feature_column])
    reads = Reads(sample_index, gene_index, *(table[name].to_numpy() for name in ("nT", "TC", "n")))
    adata = ad.AnnData(obs=pd.DataFrame(index=samples), var=pd.DataFrame(index=genes))
    return add_conversion_reads(adata, reads, is_bulk=True)


def read_dynast_counts(path: Path) -> ad.AnnData:
    """Each row is one molecule. With several runs, a cell is named "<sample>_<barcode>"."""
    paths = find_dynast_files(path) if path.is_dir() else [path]
    tables = [_read_dynast_run(path) for path in paths]
    cell_indices = []
    frames: list[pd.DataFrame] = []
    for run_path, table in zip(paths, tables, strict=True):
        sample = run_path.resolve().parent.name
        cell_index, barcodes = encode_names(table["barcode"])
        cell_indices.append(cell_index + sum(len(frame) for frame in frames))
        names = f"{sample}_" + barcodes if len(paths) > 1 else barcodes
        frames.append(pd.DataFrame({"sample": sample}, names))
    all_genes = pd.api.types.union_categoricals([table["GX"] for table in tables])
    gene_index, genes = encode_names(pd.Series(all_genes))

    def concatenate(columns: list[pd.Series]) -> np.ndarray:
        return np.concatenate([column.to_numpy() for column in columns])

    reads = Reads(
        np.concatenate(cell_indices),
        gene_index,
        concatenate([table["T"] for table in tables]),
        concatenate([table["TC"] for table in tables]),
        np.ones(len(gene_index), np.float32),
    )
    splicing_masks = {
        prefix: concatenate([table["velocity"] == state for table in tables])
        for prefix, state in (("u", "unspliced"), ("s", "spliced"))
    }
    adata = ad.AnnData(obs=pd.concat(frames).astype("category"), var=pd.DataFrame(index=genes))
    has_splicing = all(mask.any() for mask in splicing_masks.values())
    return add_conversion_reads(adata, reads, False, splicing_masks if has_splicing else {})


def _read_dynast_run(path: Path) -> pd.DataFrame:
    table = read_columns(path, ["barcode", "GX", "velocity"], ["TC", "T"])
    require_names(table, ["barcode"], path)
    require_counts(table, ["TC", "T"], path)
    require_rows(table, "TC", table["TC"] <= table["T"], "at most T", path)
    table = table[table["GX"] != ""]
    if table.empty:
        raise InputError(f"Expected gene names in column 'GX' of {path}; it is empty.")
    return table
