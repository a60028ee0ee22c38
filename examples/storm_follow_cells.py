"""Follow cells along the velocity field for some hours, and compare with their true age."""

import jax
import matplotlib.pyplot as plt
import numpy as np

import storm_jax as storm

PERIOD = 21.0  # The hours of the simulated cell cycle, which the fit does not receive.

adata = storm.datasets.simulate("cell_cycle")
storm.tl.fit(adata, duration="duration")
vel = storm.tl.velocity(adata)
field, position = storm.tl.velocity_field(vel), vel.obsm["X_pca"]
age = PERIOD * vel.obs["cycle_position"].to_numpy()


def estimate_age(points):
    """Compute the circular mean of the true age of the 30 cells nearest to each point."""
    distance = np.linalg.norm(np.asarray(points)[:, None, :2] - position[:, :2], axis=2)
    angle = np.exp(2j * np.pi * age[np.argpartition(distance, 30)[:, :30]] / PERIOD)
    return np.angle(angle.sum(axis=1)) * PERIOD / (2 * np.pi)


for hours in (2.0, 4.0, 8.0):
    forecast = field.follow(position[:100], hours, n_samples=20)
    elapsed = (estimate_age(forecast.centre) - age[:100]) % PERIOD
    sampled = np.array([(estimate_age(ends) - age[:100]) % PERIOD for ends in forecast.outcomes])
    low, high = np.median(np.percentile(sampled, [10, 90], axis=0), axis=1)
    print(
        f"Followed for {hours:g} h, cells are {np.median(elapsed):.1f} h older "
        f"(80% of a cell's outcomes: {low:.1f}-{high:.1f} h)."
    )
    assert abs(np.median(elapsed) - hours) < 0.15 * hours

# The field is a function, so it has derivatives: here, its rotation near the first cell.
eigenvalues = np.linalg.eigvals(jax.jacobian(field)(position[0])[:2, :2])
print("Eigenvalues of the Jacobian, per hour:", eigenvalues.round(2))

times = np.linspace(0, 8, 200)
path = field.follow(np.tile(position[0], (200, 1)), times)
plt.scatter(*position[:, :2].T, c=age, s=3, cmap="twilight")
plt.colorbar(label="True age (h)")
plt.plot(*path[:, :2].T, color="black")
plt.gca().set(xlabel="PC 1", ylabel="PC 2", title="One cell, followed for 8 h")
plt.show()
