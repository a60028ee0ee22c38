"""Choose the labeling durations that make gamma most precise, by gradient descent.

The variance comes from the Fisher information of `log_prob`, and simulated experiments check it.
"""

import jax
import jax.numpy as jnp
import optax

import storm_jax as storm
from storm_jax.models import Baseline

GAMMA = jnp.log(2) / jnp.array([1.0, 2.0, 4.0])  # The half-lives of interest, in hours.
CELL_COUNT = 2000  # At each duration. A size factor of 2,000 is the same as that many cells.
MIN_DURATION, MAX_DURATION = 0.25, 6.0


def compute_variance(durations, gamma):
    """Of log gamma, for a gene with one count per cell."""
    truth = jnp.log(jnp.array([gamma, gamma]))
    expected = Baseline(*jnp.exp(truth)).mean(durations, CELL_COUNT)

    def compute_log_likelihood(logs):
        return Baseline(*jnp.exp(logs)).log_prob(expected, durations, CELL_COUNT).sum()

    return jnp.linalg.inv(-jax.hessian(compute_log_likelihood)(truth))[1, 1]


def compute_loss(log_durations):
    return jnp.log(jax.vmap(compute_variance, (None, 0))(jnp.exp(log_durations), GAMMA)).mean()


optimizer = optax.adam(0.05)


def update_durations(_, carry):
    logs, optimizer_state = carry
    updates, optimizer_state = optimizer.update(jax.grad(compute_loss)(logs), optimizer_state)
    return jnp.clip(logs + updates, jnp.log(MIN_DURATION), jnp.log(MAX_DURATION)), optimizer_state


initial_durations = jnp.array([1.5, 3.0, 4.5, 6.0])
optimal_durations = jnp.exp(
    jax.lax.fori_loop(
        0, 300, update_durations, (jnp.log(initial_durations), optimizer.init(initial_durations))
    )[0]
)


def simulate_error(durations):
    gamma = jnp.repeat(GAMMA, 512)
    counts = Baseline(gamma, gamma).sample(jax.random.key(0), durations[:, None], CELL_COUNT)
    fitted = storm.estimate(Baseline(1.0, 1.0), counts, durations, CELL_COUNT).model
    return jnp.sqrt(jnp.mean(jnp.log(fitted.gamma / gamma) ** 2))


errors = [simulate_error(durations) for durations in (initial_durations, optimal_durations)]
for durations, error in zip((initial_durations, optimal_durations), errors, strict=True):
    print(f"{', '.join(f'{hours:.2g}' for hours in durations)} h: gamma is off by {error:.1%}")
assert errors[1] < errors[0]
