"""Transcription as a neural network of the cell's state, trained through `log_prob`.

Unlike pooling over neighbours, this is a function: it can be evaluated on held-out cells, and
needs none of their labeled counts.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import storm_jax as storm

design = {"n_cells": 2000, "n_genes": 200, "durations": [0.5]}
adata = storm.datasets.simulate(depth=1e3, **design)
storm.tl.fit(adata, duration="duration", size_factor="true_size_factor")
vel = storm.tl.velocity(adata, genes=adata.var_names)

state = vel.obsm["X_pca"][:, :3] / vel.obsm["X_pca"][:, 0].std()
new = adata.layers["new"].toarray()
size = adata.obs[["storm_size_factor"]].to_numpy()
mean_alpha, gamma = adata.var[["storm_alpha", "storm_gamma"]].to_numpy().T
train, test = slice(0, 1500), slice(1500, None)


def predict_transcription(network, state):
    return mean_alpha * jnp.exp(jax.vmap(network)(state))


def compute_loss(network):
    model = storm.models.Baseline(predict_transcription(network, state[train]), gamma)
    return -model.log_prob(new[train], 0.5, size[train]).mean()


optimizer = optax.adamw(1e-2, weight_decay=0.3)


@eqx.filter_jit
def update_network(network, optimizer_state):
    weights = eqx.filter(network, eqx.is_array)
    updates, optimizer_state = optimizer.update(
        eqx.filter_grad(compute_loss)(network), optimizer_state, weights
    )
    return eqx.apply_updates(network, updates), optimizer_state


network = eqx.nn.MLP(3, adata.n_vars, 8, 1, jax.nn.tanh, key=jax.random.key(0))
optimizer_state = optimizer.init(eqx.filter(network, eqx.is_array))
for _ in range(500):
    network, optimizer_state = update_network(network, optimizer_state)

# Transcription is velocity plus decay. The same cells at a millionfold depth give the true level.
true_level = storm.datasets.simulate(depth=1e9, **design).X.toarray() / (1e6 * size)
truth = (adata.layers["true_velocity"] + adata.var["true_gamma"].to_numpy() * true_level)[test]
estimates = {
    "one rate per gene": mean_alpha,
    "network": predict_transcription(network, state[test]),
}
errors = {name: np.abs(alpha - truth).sum() / truth.sum() for name, alpha in estimates.items()}
for name, error in errors.items():
    print(f"{name}: {error:.1%} error on held-out cells")
assert errors["network"] < errors["one rate per gene"]
