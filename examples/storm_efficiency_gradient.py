"""How much does each half-life depend on the labeling efficiency? Ask `jax.grad`.

The derivative passes through the cells' posteriors over past states and through every solve.
"""

import jax
import jax.numpy as jnp

import storm_jax as storm

jax.config.update("jax_enable_x64", True)

adata = storm.datasets.simulate(n_cells=400, n_genes=100, depth=1000, durations=[1.0])
past, genes = storm.tl.past_states(adata, duration="duration")


def compute_mean_log_gamma(efficiency):
    return jnp.log(past.rates(efficiency).gamma).mean()


slope = jax.grad(compute_mean_log_gamma)(0.95)
print(f"Over {len(genes)} genes, one point more of efficiency moves gamma by {slope:+.2f}%.")
