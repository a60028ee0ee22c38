"""The lung analysis of the CSHMM-TF paper (Lin, Ding and Bar-Joseph 2020), with the paper's rules.

Those rules call TFs by a t-test against the parent path and an uncorrected p-value. A table with
permuted targets shows how many TFs they call by chance, which is why they are not the default.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import cshmm_jax as cshmm

PAPER_RULES = {
    "continuous": False,
    "use_time": False,
    "changed_genes": "t-test",
    "tf_cutoff": "p_value",
}

adata, targets = cshmm.datasets.lung(), cshmm.datasets.human_targets()
cshmm.tl.fit(adata, targets=targets, **PAPER_RULES)
tfs = adata.uns["cshmm"]["tfs"]

print(pd.crosstab(adata.obs["label"], adata.obs["cshmm_path"]))
for path, path_tfs in tfs.groupby("path"):
    print(f"Path {path}, in order of onset:", ", ".join(path_tfs["tf"]))
cshmm.pl.tree(adata, color="label", x="pseudotime", n_tfs=5)
plt.savefig("lung_tree.png", dpi=150)

# The paper's comparison method uses each TF's own expression, against the parent path.
by_expression = cshmm.tl.differential_tfs(adata).query("p_value < 0.05")
missed = set(tfs["tf"].str.upper()) - set(by_expression["tf"].str.upper())
print(f"{len(missed)} of the {tfs['tf'].nunique()} TFs are missed by their expression alone.")

permuted = targets.assign(target=np.random.default_rng(0).permutation(targets["target"]))
cshmm.tl.fit(adata, targets=permuted, key_added="permuted", **PAPER_RULES)
print(f"Calls: {len(tfs)} with the table, {len(adata.uns['permuted']['tfs'])} with a permuted one.")
