"""Fit a tree to labeled counts, convert its pseudotime to hours, and time its TFs."""

import matplotlib.pyplot as plt
import numpy as np

import cshmm_jax as cshmm
import storm_jax as storm

adata, targets = storm.datasets.simulate_tfs(n_cells=2000, n_genes=600, depth=2000)

# The tree orders the cells. It is fitted to log-normalised totals, starting from known cell types.
total = adata.layers["total"].toarray()
adata.X = np.log1p(2000 * total / total.sum(axis=1, keepdims=True))
edges = [("Progenitor", "Fate A"), ("Progenitor", "Fate B")]
cshmm.tl.fit(adata, time=None, init=cshmm.Tree.from_labels(adata.obs["cell_type"], edges))

# The labeled counts convert pseudotime to hours. The simulated time from root to leaf is 16 h.
storm.tl.fit(adata, duration="duration", trajectory="cshmm")
print(storm.tl.path_hours(adata).round(1))

timing = storm.tl.tf_timing(adata, targets)
true_hours = adata.uns["true_tfs"].set_index("tf")["hours"].rename("true_hours")
print(timing.query("q_value < 0.05").join(true_hours, on="tf").round(2).to_string())

storm.pl.tree_in_hours(adata, timing, color="cell_type")
plt.show()
