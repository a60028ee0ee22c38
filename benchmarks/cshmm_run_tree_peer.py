"""A peer's trees at several settings: cshmm_run_tree_peer.py NAME (IN.npz OUT.json)...

The root is the cell of the first sampling time that lies farthest, in principal components, from
the mean of the later cells. Each tree is written as (parent, path, t).
"""

import json
import sys
from itertools import product
from pathlib import Path

import numpy as np
import scanpy as sc
from scipy.sparse.csgraph import breadth_first_order, minimum_spanning_tree


def find_parents(adjacency, node):
    return breadth_first_order(adjacency, node, directed=False)[1].clip(-1)


def run_paga(adata, root):
    """Leiden clusters joined by the strongest tree of PAGA's connections, and ordered by DPT."""
    sc.pp.neighbors(adata, n_neighbors=15)
    sc.tl.diffmap(adata)
    adata.uns["iroot"] = root
    sc.tl.dpt(adata)
    # Cells that the graph does not connect to the root get infinity; rank them last.
    t = np.nan_to_num(adata.obs["dpt_pseudotime"].to_numpy(), posinf=2)
    for resolution in (0.25, 0.5, 1, 2):
        sc.tl.leiden(adata, resolution=resolution, flavor="igraph", n_iterations=2)
        path, parent = adata.obs["leiden"].cat.codes.to_numpy(), np.array([-1])
        if path.any():
            sc.tl.paga(adata)
            # Clusters with no connection are joined last, and by the nearness of their centres.
            centres = np.array([adata.obsm["X_pca"][path == p].mean(0) for p in np.unique(path)])
            distances = np.linalg.norm(centres - centres[:, None], axis=2)
            cost = (
                2
                - adata.uns["paga"]["connectivities"].toarray()
                + 1e-6 * distances / distances.max()
            )
            parent = find_parents(minimum_spanning_tree(cost), path[root])
        yield f"resolution {resolution}", (parent, path, t)


def run_scfates(adata, root):
    """A principal tree less its short twigs, in diffusion space or on principal components."""
    import scFates

    scFates.pp.diffusion(adata, n_pcs=30)
    for n_components in (5, 10):
        points = adata.obsm["X_pca"][:, :n_components]
        adata.obsm[f"X_pca{n_components}"] = points / np.sqrt(points.var(axis=0).sum())
    spaces = ("X_diffusion_multiscale", "X_pca5", "X_pca10")
    for rep, n_nodes, (stiffness, sigma) in product(spaces, (30, 60), [(1, 0.1), (100, 0.025)]):
        options = {"ppt_lambda": stiffness, "ppt_sigma": sigma, "ppt_nsteps": 100, "seed": 1}
        scFates.tl.tree(adata, Nodes=n_nodes, use_rep=rep, **options)
        scFates.tl.cleanup(adata)
        graph, space = adata.uns["graph"], adata.obsm[rep]
        path = adata.obsm["X_R"].argmax(axis=1)
        parent, nodes = find_parents(graph["B"], path[root]), graph["F"].T
        t = np.sum(space * (nodes - nodes[np.where(parent < 0, path[root], parent)])[path], axis=1)
        yield f"{rep}, {n_nodes} nodes, lambda {stiffness}, sigma {sigma}", (parent, path, t)


name, *files = sys.argv[1:]
for source, target in zip(files[::2], files[1::2], strict=True):
    data = np.load(source)
    adata = sc.AnnData(data["x"])
    sc.pp.pca(adata, n_comps=30)
    is_first, points = data["time"] == data["time"].min(), adata.obsm["X_pca"]
    root = int(
        np.argmax(is_first * np.linalg.norm(points - points[~is_first].mean(axis=0), axis=1))
    )
    trees = dict({"PAGA": run_paga, "scFates": run_scfates}[name](adata, root))
    Path(target).write_text(json.dumps({k: [a.tolist() for a in v] for k, v in trees.items()}))
