"""The options of a fit, in one object that every stage reads and the result stores."""

import math
from typing import NamedTuple


class Config(NamedTuple):
    """See `tl.fit`. An empty name or tuple means that the option was not given."""

    time: str = ""
    batch: str = ""
    covariates: tuple[str, ...] = ()
    correct_depth: bool = True
    use_rep: str = ""
    terminal: str = ""
    layer: str = ""
    log_base: float = math.e
    n_clusters: tuple[int, ...] = ()
    search: bool = True
    hold_labels: bool = False
    use_time: bool = True
    continuous: bool = True
    penalty: float = 1.0
    changed_genes: str = "scored"
    tf_cutoff: str = "q_value"
    max_iterations: int = 50
    seed: int = 0
