"""A summary of each group of a comparison, as a screen of many perturbations needs."""

import numpy as np
import pandas as pd

from _storm_common.errors import InputError, format_values
from _storm_common.statistics import compute_q_values

_MECHANISMS = {"alpha": "transcription", "gamma": "stability"}
_MIN_MECHANISM_FRACTION = 0.1  # Of a group's calls; fewer are expected from false discoveries.


def summarize_comparison(table: pd.DataFrame, *, level: float = 0.05) -> pd.DataFrame:
    """Tell for each group whether it acts on transcription, on stability, on both or on neither.

    Parameters
    ----------
    table
        The result of `compare`, or that table read back from a file.
    level
        The false discovery rate, both for genes within a group and for groups within the table.

    Returns
    -------
    A row per group, and per value of `interaction` if the table has one, sorted by the number of
    changed genes:

    - `mechanism`: "transcription", "stability", "both" or "none". A rate counts if its q-value is
      below `level` and it has at least a tenth of the group's changed genes.
    - `n_alpha_up`, `n_alpha_down`, `n_gamma_up`, `n_gamma_down`: the numbers of changed genes.
    - `median_log2_alpha_ratio`, `median_log2_gamma_ratio`: the change of the typical gene.
    - `q_alpha`, `q_gamma`: the evidence that any gene changed, from Simes's test, adjusted for the
      number of groups.
    """
    required = ["group", "log2_alpha_ratio", "log2_gamma_ratio", "q_alpha", "q_gamma"]
    if not isinstance(table, pd.DataFrame) or not set(required) <= set(table):
        raise InputError(
            "Expected the table that storm.tl.compare returns, with the columns "
            f"{format_values(required)}."
        )
    if not 0 < level < 1:
        raise InputError(f"Expected level between 0 and 1; got {level!r}.")
    keys = [name for name in ("group", "interaction") if name in table]
    groups = table.groupby(keys, sort=False, observed=True)
    group_index, columns, call_counts = groups.ngroup().to_numpy(), {}, {}
    for rate in _MECHANISMS:
        is_called = table[f"q_{rate}"].to_numpy() < level
        is_increased = table[f"log2_{rate}_ratio"].to_numpy() > 0
        for direction, genes in {"up": is_increased, "down": ~is_increased}.items():
            columns[f"n_{rate}_{direction}"] = np.bincount(
                group_index[is_called & genes], minlength=groups.ngroups
            )
        call_counts[rate] = columns[f"n_{rate}_up"] + columns[f"n_{rate}_down"]
        columns[f"median_log2_{rate}_ratio"] = groups[f"log2_{rate}_ratio"].median().to_numpy()
        # The smallest Benjamini-Hochberg q-value of a group is the p-value of Simes's test.
        columns[f"q_{rate}"] = compute_q_values(groups[f"q_{rate}"].min())

    total_count = call_counts["alpha"] + call_counts["gamma"]
    is_active = [
        (columns[f"q_{rate}"] < level)
        & (call_counts[rate] >= _MIN_MECHANISM_FRACTION * total_count)
        for rate in _MECHANISMS
    ]
    mechanism = np.select(
        [np.all(is_active, axis=0), *is_active], ["both", *_MECHANISMS.values()], "none"
    )
    summary = pd.DataFrame({"mechanism": mechanism} | columns, index=groups.size().index)
    return summary.iloc[np.argsort(-total_count, kind="stable")].reset_index()
