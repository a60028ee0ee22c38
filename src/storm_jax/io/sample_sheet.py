"""Add what a count table does not record about its samples, such as their durations."""

import anndata as ad
import pandas as pd

from _storm_common.annotations import load_frame, replace_columns
from _storm_common.errors import InputError, format_values
from _storm_common.paths import PathLike
from _storm_common.tables import read_table


def add_sample_sheet(adata: ad.AnnData, path: PathLike) -> None:
    """Add the columns of a table of samples to `obs`.

    Parameters
    ----------
    adata
        Samples or cells by genes.
    path
        A text table with a header. One column identifies the rows of `adata`, by their `obs_names`
        or by a column of `obs` that is unique, such as SLAM-DUNK's file names. For cells, a row per
        sample is enough if the sheet's first column is named after a column of `obs`.

    Returns
    -------
    None. The other columns are added to `obs` as text. An empty field is a missing value.
    """
    table = read_table(path)
    keys, key_column = _match_key_columns(load_frame(adata.obs), table)
    if len(missing := keys.difference(pd.Index(key_column))):
        raise InputError(
            f"Expected a header, then every sample in one column of {path}; "
            f"it lacks {format_values(missing)}."
        )
    sheet = table.drop(columns=["", key_column.name], errors="ignore").set_axis(key_column)
    sheet = sheet[sheet.index.isin(keys)]
    for labels in (sheet.index, sheet.columns):
        if labels.has_duplicates:
            raise InputError(
                f"Expected each sample and each column once in {path}; "
                f"{format_values(labels[labels.duplicated()])} is repeated."
            )
    rows = sheet.mask(sheet == "").loc[keys]
    replace_columns(adata, "obs", {name: pd.Categorical(column) for name, column in rows.items()})


def _match_key_columns(obs: pd.DataFrame, sheet: pd.DataFrame) -> tuple[pd.Index, pd.Series]:
    """Return the key of each row of `obs`, and the column of `sheet` that lists those keys."""
    # A column without a header, which may hold row numbers, is the last choice.
    columns = sorted((column for _, column in sheet.items()), key=lambda column: not column.name)

    def find_best_column(keys: pd.Index) -> pd.Series:
        return max(columns, key=lambda column: keys.isin(column).sum())

    if obs.index.isin(key_column := find_best_column(obs.index)).any():
        return obs.index, key_column
    if columns[0].name in obs:
        return pd.Index(obs[columns[0].name].astype(str)), columns[0]
    for _, values in obs.select_dtypes(exclude=["number", "bool"]).items():
        keys = pd.Index(values.astype(str))
        if keys.is_unique and keys.isin(columns[0]).all():
            return keys, columns[0]
    return obs.index, key_column
