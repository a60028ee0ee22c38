"""Refine each cell's time off the grid, by gradient, and give it a standard error.

A fit weighs 51 values of t on each path. With little noise, that is coarser than the data allow.
The emission is differentiable in t, so Newton's method can refine it.
"""

import jax
import jax.numpy as jnp
import numpy as np

import cshmm_jax as cshmm

adata, _ = cshmm.datasets.simulate(1000, 2000, parent=[-1, 0, 0], noise=0.1)
cshmm.tl.fit(adata)
model = cshmm.tl.fitted_model(adata)
x = adata[:, adata.uns["cshmm"]["genes"]].to_df().to_numpy()
# Data with dropouts have depth as a covariate, whose effect is not a part of the emission.
x = model.subtract_effects(x, adata.obsm.get("cshmm_covariates"))
path = adata.obs["cshmm_path"].to_numpy(dtype=int)


@jax.jit
@jax.vmap
def refine_time(x, path):
    """Return one cell's best grid point, its best t, and the standard error of that t."""

    def compute_log_density(t):
        return cshmm.log_emission(model, x, path, t)

    def take_newton_step(_, t):
        slope, curvature = jax.value_and_grad(jax.grad(compute_log_density))(t)
        return jnp.clip(t + jnp.clip(slope / jnp.abs(curvature), -0.01, 0.01), 0, 1)

    grid = jnp.linspace(0, 1, 51)
    start = grid[compute_log_density(grid).argmax()]
    t = jax.lax.fori_loop(0, 5, take_newton_step, start)
    return start, t, jnp.abs(jax.hessian(compute_log_density)(t)) ** -0.5


def compute_discordance(t):
    """Compute the share of cell pairs on one path that t orders wrongly. A tie counts as half."""
    truth = adata.obs["true_pseudotime"].to_numpy()
    pairs = (path == path[:, None]) & (truth > truth[:, None])
    return np.mean(1 - np.sign(t - t[:, None])[pairs]) / 2


grid_t, refined_t, error = map(np.asarray, refine_time(x, path))
fitted_t = adata.obs["cshmm_t"].to_numpy()
print("Pairs of cells in the wrong order:")
print(f"  at the best point of the grid  {compute_discordance(grid_t):.2%}")
print(f"  at the fit's mean over it      {compute_discordance(fitted_t):.2%}")
print(f"  refined by gradient            {compute_discordance(refined_t):.2%}")
print(f"The median standard error of t is {np.median(error):.4f}; the grid's step is 0.02.")
assert compute_discordance(refined_t) < compute_discordance(grid_t)
