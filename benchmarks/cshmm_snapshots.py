"""UMI counts that break the tree model's assumptions, as real snapshots do.

Each simulation has `obs["root"]` and `obs["time"]`, and its truth in `obs["progress"]` and
`obs["label"]`. Genes respond to activities through sparse loadings on the log scale, and have
overdispersed counts whose depth varies between cells.
"""

import anndata as ad
import numpy as np
import pandas as pd


def draw_counts(rng, activities, strengths, progress, label, n_genes, depth_factor=1.0):
    """Return log-normalized counts. Each column of `activities` moves a tenth of the genes."""
    n_cells, n_programs = activities.shape
    loadings = rng.normal(size=(n_programs, n_genes)) * (rng.random((n_programs, n_genes)) < 0.1)
    abundance = np.exp(rng.normal(0, 1.1, n_genes) + (activities * strengths) @ loadings)
    abundance *= rng.gamma(6, 1, abundance.shape)
    depth = 2.5 * n_genes * depth_factor * rng.lognormal(0, 0.4, n_cells)
    counts = rng.poisson(abundance * (depth / abundance.sum(axis=1))[:, None])
    x = np.log1p(counts * (2.5 * n_genes / counts.sum(axis=1, keepdims=True).clip(1)))
    obs = {
        "progress": progress,
        "label": label,
        "root": progress < 0.12,
        "time": np.digitize(rng.normal(progress, 0.1), [0.33, 0.67]),
    }
    names = [f"cell{index}" for index in range(n_cells)]
    return ad.AnnData(x.astype(np.float32), pd.DataFrame(obs, names))


def simulate_fork(seed, n_cells=1000, n_genes=1000, strength=1.6):
    """Two fates that part half way. A `strength` near 0.7 makes the fork doubtful."""
    rng = np.random.default_rng(seed)
    progress, is_first = rng.random(n_cells), rng.random(n_cells) < 0.5
    maturity = (2 * progress - 1).clip(0)
    activities = np.column_stack([progress, maturity * is_first, maturity * ~is_first])
    label = np.where(maturity == 0, "stem", np.where(is_first, "A", "B"))
    return draw_counts(rng, activities, [1.6, strength, strength], progress, label, n_genes)


def simulate_transient_progenitor(seed, n_cells=1000, n_genes=1000, retained=0.4):
    """A progenitor with strong genes of its own, followed by a large and a small fate.

    Its descendants keep the share `retained` of its program, as endocrine cells do.
    """
    rng = np.random.default_rng(seed)
    progress, is_first = rng.random(n_cells), rng.random(n_cells) < 0.75
    pulse, maturity = np.exp(-(((progress - 0.4) / 0.15) ** 2)), ((progress - 0.7) / 0.3).clip(0)
    pulse = np.where(progress > 0.4, retained + (1 - retained) * pulse, pulse)
    activities = np.column_stack([progress, pulse, maturity * is_first, maturity * ~is_first])
    label = np.select(
        [progress < 0.25, progress < 0.55, progress < 0.75, is_first],
        ["stem", "progenitor", "precursor", "A"],
        "B",
    )
    return draw_counts(rng, activities, [2.0, 1.8, 1.6, 1.6], progress, label, n_genes)


def simulate_continuum(seed, n_cells=1000, n_genes=1000):
    """Two fates, and cells with every mixture of their programs."""
    rng = np.random.default_rng(seed)
    progress, mixture = np.sqrt(rng.random(n_cells)), rng.beta(0.7, 0.7, n_cells)
    maturity = ((progress - 0.35) / 0.65).clip(0)
    activities = np.column_stack([progress, maturity * mixture, maturity * (1 - mixture)])
    label = np.select(
        [progress < 0.35, (progress > 0.8) & (mixture > 0.8), (progress > 0.8) & (mixture < 0.2)],
        ["stem", "A", "B"],
        "mixed",
    )
    adata = draw_counts(rng, activities, [2.0, 1.5, 1.5], progress, label, n_genes)
    adata.obs["root"] = progress < 0.25
    return adata


def simulate_two_trees(seed, n_cells=1000, n_genes=1000):
    """Two forks that differ by one constant program, and share no ancestor."""
    rng = np.random.default_rng(seed)
    progress, is_first = rng.random(n_cells), rng.random(n_cells) < 0.5
    in_second_tree, maturity = rng.random(n_cells) < 0.45, (2 * progress - 1).clip(0)
    fork = np.column_stack([np.ones(n_cells), progress, maturity * is_first, maturity * ~is_first])
    activities = np.hstack([fork * ~in_second_tree[:, None], fork * in_second_tree[:, None]])
    state = np.where(maturity == 0, "stem", np.where(is_first, "A", "B"))
    label = np.char.add(state, np.where(in_second_tree, "2", "1"))
    return draw_counts(rng, activities, np.tile([1, 1.6, 1.6, 1.6], 2), progress, label, n_genes)


def simulate_cycle(seed, n_cells=1000, n_genes=1000):
    """Cells on a closed loop, on which `progress` is the phase."""
    rng = np.random.default_rng(seed)
    progress = rng.random(n_cells)
    activities = np.column_stack([np.cos(2 * np.pi * progress), np.sin(2 * np.pi * progress)])
    return draw_counts(rng, activities, [1.2, 1.2], progress, "cycling", n_genes)


def simulate_noise(seed, n_cells=1000, n_genes=1000):
    """Cells of one state, whose depth falls to a third from the first time to the last."""
    rng = np.random.default_rng(seed)
    time = rng.integers(3, size=n_cells)
    adata = draw_counts(rng, np.zeros((n_cells, 1)), [0], time / 2, "same", n_genes, 0.58**time)
    adata.obs["time"] = time
    return adata
