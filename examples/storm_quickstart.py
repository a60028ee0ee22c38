"""Rates, velocity and a streamline plot."""

import storm_jax as storm

# For real data: storm.datasets.rpe1(), or storm.read("cells.h5ad") with your duration column.
adata = storm.datasets.simulate()

storm.tl.fit(adata, duration="duration")
print(adata.var[["storm_half_life", "storm_gamma_low", "storm_gamma_high", "storm_status"]].head())

vel = storm.tl.velocity(adata)
storm.pl.streamlines(vel, basis="pca", color="duration").figure.savefig("streamlines.png")
