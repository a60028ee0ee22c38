"""The sentences of the report: what was found, how far to trust it, and the methods."""

import anndata as ad
import numpy as np
import pandas as pd

from _storm_common.annotations import get_obs_column
from _storm_common.report.content import Finding, format_count, format_versions
from storm_jax.io.options import Setting
from storm_jax.tools.record import FitRecord, TrajectoryRecord, VelocityRecord

_LEVEL = 0.05
_MAX_SCALE_RATIO = 2.0
_MAX_LISTED_VALUE_COUNT = 8
_MAX_DESCRIBED_GROUP_COUNT = 3
_METHOD_DESCRIPTIONS = {
    "steady_state": "from the labeled fraction of each gene's RNA, assuming a steady state",
    "past_state": "by comparing each cell's old RNA with the state that it was in when labeling "
    "began",
    "time_course": "jointly with a smooth curve of transcription over the harvest times",
    "trajectory": "jointly with the length in hours of each path of a given trajectory",
    "chase": "from the loss of labeled RNA after the label was washed out",
    "transient": "from the rise of new counts with the labeling duration",
    "two_stage": "by scaling a dynamical model of splicing to real time with the labeled counts",
}
_PAST_DESCRIPTIONS = {
    "steady": "Each group was assumed to be at its steady state.",
    "timed": "The time since the treatment was given, and transcription was followed over it.",
    "unknown": "The time since the treatment was not given, so a change of stability was called "
    "only where a recent change of transcription could not explain the counts.",
}


def describe_rates(rates: pd.DataFrame, record: FitRecord) -> Finding:
    half_lives = rates.loc[rates["status"] == "ok", "half_life"]
    sentences = [f"{len(half_lives):,} of {format_count(len(rates), 'gene')} have the status ok."]
    if len(half_lives):
        low, median, high = half_lives.quantile([0.25, 0.5, 0.75])
        sentences.append(
            f"Their median half-life is {median:.3g} h, and half of them lie between {low:.2g} "
            f"and {high:.2g} h."
        )
    other_counts = rates["status"].value_counts().drop("ok", errors="ignore")
    if others := [f"{count:,} {name}" for name, count in other_counts.items() if count]:
        sentences.append(f"The others are: {', '.join(others)}.")
    is_doubtful = half_lives.empty or bool(record.past_missing)
    return Finding("Half-lives", " ".join(sentences), is_doubtful)


def describe_design(adata: ad.AnnData, key: str, record: FitRecord) -> Finding:
    durations = get_obs_column(adata, f"{key}_duration", "duration").to_numpy(float)
    if not record.estimator.is_chase and (durations > 0).any():
        durations = durations[durations > 0]  # Controls have duration 0.
    rows = format_count(adata.n_obs, "bulk sample" if record.is_bulk else "cell")
    stage = "The chase" if record.estimator.is_chase else "Labeling"
    sentences = [f"The data have {rows}. {stage} lasted {_format_hours(durations)}."]
    if record.time_course is not None:
        harvests = _format_hours(record.time_course.harvests)
        sentences.append(f"The harvests were at {harvests} after the stimulus.")
    sentences.append(f"Rates were estimated {_METHOD_DESCRIPTIONS[record.method]}.")
    return Finding("Design", " ".join([*sentences, *record.assumptions]))


def _format_hours(hours: np.ndarray) -> str:
    values = np.unique(hours[np.isfinite(hours)])
    if len(values) > _MAX_LISTED_VALUE_COUNT:
        return f"{len(values)} different times, from {values[0]:.3g} to {values[-1]:.3g} h"
    *first, last = (f"{value:.3g} h" for value in values)
    return f"{', '.join(first)} and {last}" if first else last


def describe_labeling(record: FitRecord) -> Finding:
    sentences = [
        f"The fit takes {_format_fraction(record.efficiency)} of new molecules to read as "
        f"labeled (the efficiency), and {_format_fraction(record.background)} of old ones (the "
        "background)."
    ]
    if record.efficiency == 1:
        sentences.append("An efficiency of 100% is given or assumed; it is not a measurement.")
    if record.lag:
        sentences.append(f"The label took {record.lag:.2g} h to reach new RNA.")
    if record.washout_delay:
        sentences.append(f"Labeling went on for {record.washout_delay:.2g} h after the washout.")
    if record.dropout:
        sentences.append(f"{record.dropout:.0%} of the labeled RNA was lost before sequencing.")
    return Finding("Labeling", " ".join(sentences))


def _format_fraction(setting: Setting) -> str:
    if isinstance(setting, str):
        return f"the fraction in the column {setting!r}"
    return f"{100 * setting:.3g}%"


def describe_common_scale(record: FitRecord) -> Finding:
    low, high = record.common_scale
    if low == high and (record.efficiency_error or record.lag_error):
        text = "This fit does not store the uncertainty that all genes share. A new fit does."
    elif low == high:
        text = (
            "The labeling was taken as known, so the intervals include no uncertainty about it. If "
            "the label was less efficient than stated, all half-lives are too long."
        )
    else:
        text = (
            "Uncertainty about the labeling affects all genes together: the true half-lives may "
            f"be {1 / high:.2f} to {1 / low:.2f} times those reported (95% interval). Each gene's "
            "interval includes this. The order of the genes does not depend on it."
        )
    return Finding("Scale of the half-lives", text, high / low > _MAX_SCALE_RATIO)


def describe_path_hours(trajectory: TrajectoryRecord) -> Finding:
    is_measured = np.isfinite(trajectory.paths["hours_high"])
    text = (
        f"The labels measure the length in hours of {is_measured.sum()} of "
        f"{format_count(len(is_measured), 'path')}. The order of the cells was given, not measured."
    )
    return Finding("Trajectory", text, not is_measured.all())


def describe_velocity(velocity: ad.AnnData) -> list[Finding]:
    if "velocity_q_value" not in velocity.obs:
        text = "This velocity has no test of motion. Compute it again to obtain one."
        return [Finding("Evidence of motion", text, True)]
    moving_fraction = (velocity.obs["velocity_q_value"] < _LEVEL).mean()
    evidence = velocity.uns["velocity_evidence"]
    text = "The labels show no motion in any state of the cells."
    if moving_fraction:
        text = f"The labels show motion in {moving_fraction:.0%} of the cells (q < {_LEVEL})."
    is_external = evidence["direction_source"] != "labels"
    if is_external:
        text += (
            f" The direction of the arrows comes from the {evidence['direction_source']}, so it is "
            "no independent evidence. Its agreement with the labels, on a scale from -1 to 1, is "
            f"{evidence['label_agreement']:.2f}."
        )
    findings = [Finding("Evidence of motion", text, is_external or not moving_fraction)]
    if "decay_q_value" in velocity.var:
        varying_count = (velocity.var["decay_q_value"] < _LEVEL).sum()
        text = (
            f"The decay rate differs between cell states for {varying_count:,} of "
            f"{format_count(velocity.n_vars, 'velocity gene')} (q < {_LEVEL})."
        )
        findings.append(Finding("Regulated decay", text))
    return findings


def describe_comparison(comparison: pd.DataFrame, summary: pd.DataFrame) -> list[Finding]:
    reference = comparison["reference"].iloc[0]
    if len(summary) > _MAX_DESCRIBED_GROUP_COUNT:
        counts = summary["mechanism"].value_counts()
        text = (
            f"Of {len(summary):,} groups, {counts.get('transcription', 0):,} act on transcription, "
            f"{counts.get('stability', 0):,} on stability, and {counts.get('both', 0):,} on both."
        )
        findings = [Finding(f"Groups against {reference}", text)]
    else:
        findings = [_describe_group(row, reference) for _, row in summary.iterrows()]
    tested_count = comparison["gene"][comparison["p_alpha"].notna()].nunique()
    design = f"{format_count(tested_count, 'gene')} could be tested."
    has_replicates = "replicate" in comparison.attrs.get("options", {})
    if not has_replicates:
        design += " No replicates were named, so each cell or bulk sample counts as independent."
    findings.append(Finding("Design of the comparison", design))
    is_unknown = bool((comparison["past"] == "unknown").any())
    return [*findings, Finding("The time before labeling", _describe_past(comparison), is_unknown)]


def _describe_group(row: pd.Series, reference: object) -> Finding:
    text = (
        f"Transcription rises for {format_count(row['n_alpha_up'], 'gene')} and falls for "
        f"{row['n_alpha_down']:,}. Degradation is faster for {row['n_gamma_up']:,} and slower for "
        f"{row['n_gamma_down']:,} (q < {_LEVEL}). The typical gene's degradation rate changes by "
        f"a factor of {2 ** row['median_log2_gamma_ratio']:.2f}."
    )
    background = f", in {row['interaction']}" if "interaction" in row else ""
    return Finding(f"{row['group']} against {reference}{background}", text)


def _describe_past(comparison: pd.DataFrame) -> str:
    return " ".join(_PAST_DESCRIPTIONS[past] for past in comparison["past"].dropna().unique())


def describe_fit_methods(record: FitRecord) -> str:
    return (
        "Rates of transcription and degradation were estimated from metabolic-labeling counts "
        f"with {format_versions()}, an implementation and extension of Storm (Peng, Qiu and Li "
        f"2024, PLoS Computational Biology), using its {record.model} model. They were estimated "
        f"{_METHOD_DESCRIPTIONS[record.method]}. The efficiency of labeling was taken to be "
        f"{_format_fraction(record.efficiency)}, and the background "
        f"{_format_fraction(record.background)}. Half-lives are ln 2 divided by the degradation "
        "rate, and are given with 95% intervals."
    )


def describe_velocity_methods(velocity: ad.AnnData, record: VelocityRecord) -> str:
    text = (
        f"The velocity of {record.kind} RNA was computed for "
        f"{format_count(velocity.n_vars, 'gene')} with the {record.method} method."
    )
    if "velocity_q_value" in velocity.obs:
        text += f" Motion was tested from the labels alone, at a false discovery rate of {_LEVEL}."
    return text


def describe_comparison_methods(comparison: pd.DataFrame) -> str:
    return (
        "Rates of transcription and degradation were compared with those of the group "
        f"{comparison['reference'].iloc[0]} using {format_versions()}, with variances moderated "
        "across genes. "
        f"{_describe_past(comparison)} P-values were adjusted within each group by the method of "
        "Benjamini and Hochberg."
    )
