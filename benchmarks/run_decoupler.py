"""Score TFs by decoupler's univariate regression, on each table of contrasts in a directory."""

import sys
from pathlib import Path

import decoupler
import pandas as pd

directory = Path(sys.argv[1])
targets = pd.read_csv(directory / "targets.csv", keep_default_na=False)
for source in directory.glob("*.genes"):
    scores, _ = decoupler.mt.ulm(pd.read_csv(source, index_col=0), targets)
    scores.to_csv(source.with_suffix(".tfs"))
