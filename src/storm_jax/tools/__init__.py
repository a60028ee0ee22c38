"""`storm.tl`: an AnnData in, columns or tables out."""

from storm_jax.tools.bursts import compare_bursts, fit_bursts
from storm_jax.tools.check_labels import check_labels
from storm_jax.tools.compare import compare
from storm_jax.tools.conversions import fit_conversions
from storm_jax.tools.count_tests import count_summary, count_test, totals_test
from storm_jax.tools.enrichment import enrich
from storm_jax.tools.fit import fit, past_states
from storm_jax.tools.groups import rates_by_group
from storm_jax.tools.hours import path_hours
from storm_jax.tools.phases import phase_durations
from storm_jax.tools.screen import summarize_comparison
from storm_jax.tools.tf_timing import tf_timing
from storm_jax.tools.velocity import velocity
from storm_jax.tools.velocity_analysis import (
    add_dynamo_keys,
    consistency,
    correctness,
    project,
    rank_decay_genes,
    rank_velocity_genes,
    velocity_field,
)

__all__ = [
    "add_dynamo_keys",
    "check_labels",
    "compare",
    "compare_bursts",
    "consistency",
    "correctness",
    "count_summary",
    "count_test",
    "enrich",
    "fit",
    "fit_bursts",
    "fit_conversions",
    "past_states",
    "path_hours",
    "phase_durations",
    "project",
    "rank_decay_genes",
    "rank_velocity_genes",
    "rates_by_group",
    "summarize_comparison",
    "tf_timing",
    "totals_test",
    "velocity",
    "velocity_field",
]
