"""Write simulated sparse whole transcriptomes of any size, without holding them in memory."""

import anndata as ad
import h5py
import numpy as np
import pandas as pd
from scipy import sparse

import storm_jax as storm

STATE_COUNT = 600
CELLS_PER_BATCH = 10_000


def write_transcriptome(path, cell_count, gene_count, depth=4000, abundance_spread=1.5, seed=0):
    """Sample each cell's molecules from one of many nearly noise-free states on two branches.

    With the defaults and 20,000 genes, a cell has about 2,300 detected genes, as in droplet data.
    """
    rng = np.random.default_rng(seed)
    states = storm.datasets.simulate(
        n_cells=STATE_COUNT,
        n_genes=gene_count,
        durations=[0.5, 1, 2],
        depth=1e4 * gene_count,
        size_spread=0,
        seed=seed,
    )
    abundance = rng.lognormal(0, abundance_spread, gene_count)
    new, total = (states.layers[name].toarray() * abundance for name in ("new", "total"))
    scale = depth / np.median(total.sum(axis=1))
    means = scale * new, scale * (total - new)
    state = rng.integers(STATE_COUNT, size=cell_count)
    obs = states.obs.iloc[state][["duration", "cell_type"]].reset_index(drop=True).rename(str)
    storm.write(ad.AnnData(obs=obs, var=pd.DataFrame(states.var)), path)

    with h5py.File(path, "a") as file:
        for start in range(0, cell_count, CELLS_PER_BATCH):
            batch = state[start : start + CELLS_PER_BATCH]
            size_factor = rng.lognormal(0, 0.3, len(batch))
            new, old = (sample_molecules(rng, mean, batch, size_factor) for mean in means)
            for name, counts in {"new": new, "total": new + old}.items():
                if start:
                    ad.io.sparse_dataset(file["layers"][name]).append(counts)
                else:
                    options = {"chunks": (min(1 << 16, len(batch)),), "indptr_dtype": np.int64}
                    ad.io.write_elem(file["layers"], name, counts, dataset_kwargs=options)


def sample_molecules(rng, means, state, size_factor):
    """Draw each gene's molecules for all cells of a state, and assign them to the cells by size."""
    blocks, gene_count = [], means.shape[1]
    for index in np.unique(state):
        size = size_factor[state == index]
        counts = rng.poisson(size.sum() * means[index])
        genes = np.repeat(np.arange(gene_count, dtype=np.int32), counts)
        cells = rng.choice(len(size), len(genes), p=size / size.sum()).astype(np.int32)
        entries = (np.ones(len(genes), np.float32), (cells, genes))
        blocks.append(sparse.csr_matrix(entries, (len(size), gene_count)))
    return sparse.vstack(blocks, format="csr")[np.argsort(np.argsort(state, kind="stable"))]
