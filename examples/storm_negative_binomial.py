"""A count model of your own needs only `log_prob` and `bounds`. `tl.fit` does the rest."""

from typing import ClassVar

import equinox as eqx
import jax

import storm_jax as storm
from storm_jax.models import Baseline


class NegativeBinomial(eqx.Module):
    alpha: jax.Array
    gamma: jax.Array
    dispersion: jax.Array

    bounds: ClassVar = Baseline.bounds | {"dispersion": (1e-3, 100.0)}

    def log_prob(self, counts, duration, size_factor):
        mean = Baseline(self.alpha, self.gamma).mean(duration, size_factor)
        success = 1 / (1 + self.dispersion * mean)
        return jax.scipy.stats.nbinom.logpmf(counts, 1 / self.dispersion, success)


options = {"n_cells": 500, "n_genes": 96, "depth": 10_000, "size_spread": 1.0}
adata = storm.datasets.simulate("stationary", dispersion=0.5, **options)

errors = {}
for name, model in {"Poisson": "baseline", "NB": NegativeBinomial(1.0, 0.3, 1.0)}.items():
    storm.tl.fit(adata, duration="duration", model=model, size_factor="true_size_factor")
    var, truth = adata.var, adata.var["true_gamma"]
    errors[name] = (var["storm_gamma"] / truth - 1).abs().median()
    coverage = truth.between(var["storm_gamma_low"], var["storm_gamma_high"]).mean()
    print(f"{name}: gamma is off by {errors[name]:.1%}, and {coverage:.0%} of intervals hold it.")
print(f"The median dispersion is {var['storm_dispersion'].median():.2f}; the truth is 0.5.")
print(storm.tl.velocity(adata))
assert errors["NB"] < errors["Poisson"]
