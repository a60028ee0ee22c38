"""A branching tree, and the TFs of each path in their order of activation."""

import cshmm_jax as cshmm

# For real data: cshmm.datasets.lung(), cshmm.datasets.human_targets()
# or your own: cshmm.read("cells.h5ad"), cshmm.read_targets("collectri.csv")
adata, targets = cshmm.datasets.simulate(1000, 1000)

cshmm.tl.fit(adata, time="time", targets=targets)
print(adata.obs[["cshmm_path", "cshmm_pseudotime", "cshmm_confidence"]].head())
print(adata.uns["cshmm"]["tfs"][["path", "tf", "onset", "direction", "q_value"]])

cshmm.pl.tree(adata, color="time").figure.savefig("tree.png", dpi=110)
