"""The record of a fit, and fits that earlier releases stored."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import storm_jax as storm
from storm_jax.tools.record import FORMAT, find_velocity_key, read_fit, read_stated_experiment

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
STEADY_OPTIONS = {"duration": "duration", "method": "steady_state"}


def read_fixture(name):
    return storm.read(STORED_DIRECTORY / f"storm_{name}.h5ad")


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("fit_1", "past_state"),
        ("fit_2", "past_state"),
        ("time_course_2", "time_course"),
        ("trajectory_2", "trajectory"),
    ],
)
def test_stored_fit_is_migrated_without_being_modified(name, method):
    adata = read_fixture(name)
    record = read_fit(adata, "storm")
    assert (record.estimator.name, record.has_splicing, record.lag) == (method, False, 0)
    assert (record.time_course is not None) == (method == "time_course")
    assert (record.trajectory is not None) == (method == "trajectory")
    assert record.to_mapping()["format"] == FORMAT > adata.uns["storm"]["format"]
    assert_allclose(read_stated_experiment(adata, "storm").duration, adata.obs["duration"])
    assert storm.pl.half_lives(adata).patches


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fit_1", "fit_2", "time_course_2", "trajectory_2"])
def test_stored_fit_gives_velocity_in_the_current_format(name):
    velocity = storm.tl.velocity(read_fixture(name))
    assert np.isfinite(velocity.layers["velocity"]).all()
    assert velocity.uns["storm"]["format"] == FORMAT


@pytest.mark.parametrize(("name", "method"), [("velocity_1", "pooled"), ("velocity_2", "field")])
def test_stored_velocity_object_is_readable(name, method):
    velocity = read_fixture(name)
    assert read_fit(velocity, find_velocity_key(velocity)).velocity.method == method
    assert storm.pl.half_lives(velocity).patches


@pytest.mark.parametrize("name", ["fit_1", "time_course_2", "trajectory_2"])
def test_refit_removes_every_entry_of_a_stored_fit(name):
    adata = read_fixture(name)
    storm.tl.fit(adata, **STEADY_OPTIONS)
    assert adata.uns["storm"]["format"] == FORMAT
    assert not [*adata.varm, *adata.obsm]
    assert not {"storm_time", "storm_hours"} & set(adata.obs)
    assert "storm_departed" not in adata.var


def test_format_1_chase_has_no_pulse_duration():
    adata = read_fixture("fit_1")
    adata.uns["storm"]["method"] = "chase"
    experiment = read_stated_experiment(adata, "storm")
    assert np.isinf(experiment.duration).all()
    assert_allclose(experiment.chase, adata.obs["duration"])


def test_newer_format_is_refused():
    adata = read_fixture("fit_2")
    adata.uns["storm"]["format"] = FORMAT + 1
    with pytest.raises(storm.InputError, match="newer storm-jax"):
        storm.tl.velocity(adata)


def test_record_is_unchanged_by_saving(cells, tmp_path):
    few_cells = cells[:30].copy()
    storm.tl.fit(few_cells, duration="duration")
    storm.write(few_cells, tmp_path / "fit.h5ad")
    record = read_fit(storm.read(tmp_path / "fit.h5ad"), "storm")
    assert record == read_fit(few_cells, "storm")
    assert "steady_state" in record.warnings[0]


def test_fit_does_not_overwrite_scvelo_columns(cells):
    cells.var["fit_alpha"] = 1.0
    with pytest.raises(storm.InputError, match="overwrite 'fit_alpha' in var"):
        storm.tl.fit(cells, key_added="fit", **STEADY_OPTIONS)
    assert (cells.var["fit_alpha"] == 1).all()
    assert "fit" not in cells.uns


def test_late_conflict_leaves_the_anndata_unchanged(cells):
    cells.var["storm_robustness"] = 1.0
    obs_columns, var_columns = list(cells.obs), list(cells.var)
    with pytest.raises(storm.InputError, match="overwrite 'storm_robustness'"):
        storm.tl.fit(cells, **STEADY_OPTIONS)
    assert (list(cells.obs), list(cells.var)) == (obs_columns, var_columns)


def test_refit_succeeds_after_the_record_is_lost(cells):
    storm.tl.fit(cells, **STEADY_OPTIONS)
    del cells.uns["storm"]
    storm.tl.fit(cells, **STEADY_OPTIONS)
    assert read_fit(cells, "storm").method == "steady_state"


def test_seed_none_records_a_seed_that_reproduces_the_fit(cells, rates):
    expected = rates(cells, seed=None)
    assert_allclose(rates(cells, seed=cells.uns["storm"]["seed"]), expected)
    with pytest.raises(storm.InputError, match=r"seed.*1\.5"):
        rates(cells, seed=1.5)


def test_fit_of_a_view_leaves_its_parent_unchanged(cells, rates):
    view = cells[cells.obs["duration"] > 0.25]
    expected = rates(view.copy(), method="steady_state")
    assert_allclose(rates(view, method="steady_state"), expected)
    assert "storm" in view.uns
    assert "storm" not in cells.uns
    assert "storm_gamma" not in cells.var
