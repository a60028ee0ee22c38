"""How the files of this directory were written, with the release at commit c5c98d8.

They stand for what users have stored, so they are never written again.
"""

from pathlib import Path

import cshmm_jax as cshmm
import storm_jax as storm

if __name__ == "__main__":
    directory = Path(__file__).parent
    cells = storm.datasets.simulate(n_cells=240, n_genes=60, depth=600)
    cells.layers = {name: cells.layers[name] for name in ("new", "total")}
    storm.tl.fit(cells, duration="duration")
    cells.write_h5ad(directory / "storm_fit_1.h5ad", compression="gzip")
    velocity = storm.tl.velocity(cells, genes=cells.var_names[cells.var["storm_selected"]][:20])
    velocity.write_h5ad(directory / "storm_velocity_1.h5ad", compression="gzip")

    course, targets = cshmm.datasets.simulate(200, 300, parent=(-1, 0, 0), n_tfs=8)
    course.X = course.X.round(1)
    cshmm.tl.fit(course, time="time", targets=targets)
    course.write_h5ad(directory / "cshmm_fit_1.h5ad", compression="gzip")
