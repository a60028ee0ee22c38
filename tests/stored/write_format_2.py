"""The script that wrote the format 2 fixtures, with the release at commit 67f75a2.

The fixtures represent files that users have stored, so they are never written again.
"""

from pathlib import Path

import cshmm_jax as cshmm
import storm_jax as storm

OUTPUT_DIRECTORY = Path(__file__).parent


def simulate_counts(scenario, **options):
    adata = storm.datasets.simulate(scenario, n_cells=300, n_genes=60, depth=900, **options)
    adata.layers = {name: adata.layers[name] for name in ("new", "total")}
    return adata


def write_fixture(adata, name):
    adata.write_h5ad(OUTPUT_DIRECTORY / f"{name}_2.h5ad", compression="gzip")


if __name__ == "__main__":
    cells = simulate_counts("two_branches")
    storm.tl.fit(cells, duration="duration")
    write_fixture(cells, "storm_fit")
    velocity_genes = cells.var_names[cells.var["storm_selected"]][:20]
    write_fixture(storm.tl.velocity(cells, genes=velocity_genes), "storm_velocity")

    harvests = simulate_counts("time_course")
    storm.tl.fit(harvests, duration="duration", time="time")
    write_fixture(harvests, "storm_time_course")

    lineage = simulate_counts("stimulus", durations=[2.0])
    storm.tl.fit(lineage, duration="duration", trajectory="true_time")
    write_fixture(lineage, "storm_trajectory")

    for name, options in {
        "cshmm_fit": {"batch": "batch"},
        "cshmm_fitted_genes": {"changed_genes": "fitted"},
    }.items():
        course, targets = cshmm.datasets.simulate(200, 300, parent=(-1, 0, 0), n_tfs=8, n_batches=2)
        course.X = course.X.round(1)
        cshmm.tl.fit(course, time="time", targets=targets, **options)
        write_fixture(course, name)
