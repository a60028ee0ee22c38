"""The summary of a fit: the estimates that its record stores, and the lines that are logged."""

import logging
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from storm_jax.diagnostics.report import compute_common_scale
from storm_jax.estimators.fitting import ExperimentFit
from storm_jax.estimators.measurement.fitting import MIN_GENE_COUNT
from storm_jax.io.loading import LoadedExperiment

_MAX_SCALE_RATIO = 2.0
"""Of the limits of the common scale, above which a warning is logged."""
_MAX_DROPOUT = 0.2
_HOUR_PARAMETERS = ("lag", "washout_delay")

logger = logging.getLogger(__name__)


@contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Collect the warnings that the current thread logs to the package's logger."""
    messages: list[str] = []
    thread = threading.get_ident()

    class Collector(logging.NullHandler):
        def handle(self, record: logging.LogRecord) -> bool:
            if record.thread == thread:
                messages.append(record.getMessage())
            return True

    package_logger, handler = logging.getLogger("storm_jax"), Collector(logging.WARNING)
    package_logger.addHandler(handler)
    try:
        yield messages
    finally:
        package_logger.removeHandler(handler)


def build_fit_settings(loaded: LoadedExperiment, fits: ExperimentFit) -> dict[str, Any]:
    """The entries of the stored record that the fit chose or estimated."""
    experiment, measurement = fits.measurement.apply(loaded.experiment), fits.measurement
    estimate, draws, selected = measurement.estimate, measurement.draws, measurement.selected
    weights = experiment.size_factor * experiment.labeled
    background = float(np.average(experiment.background, weights=weights))
    efficiency = float(np.average(experiment.efficiency, weights=weights))
    mean_loss = (draws.loss - estimate.loss) @ measurement.sample_weights
    is_background_stated = not (selected.background or estimate.dropout)
    return {
        "method": fits.estimator.name,
        "splicing": experiment.n_channels > 1,
        "layers": dict(loaded.roles),
        "bulk": loaded.size_factors.bulk,
        "background": loaded.corrections.background if is_background_stated else background,
        "efficiency": efficiency if selected.efficiency else loaded.corrections.efficiency,
        "lag": float(estimate.lag),
        "washout_delay": float(estimate.washout_delay),
        "dropout": float(estimate.dropout),
        "background_error": _compute_error(draws.background - estimate.background),
        "efficiency_error": _compute_error(efficiency * np.expm1(-mean_loss)),
        "lag_error": _compute_error(draws.lag - estimate.lag),
        "washout_delay_error": _compute_error(draws.washout_delay - estimate.washout_delay),
        "dropout_error": _compute_error(draws.dropout - estimate.dropout),
        "gene_efficiency_sd": float(measurement.gene_efficiency_sd),
        "common_scale": compute_common_scale(fits),
    }


def _compute_error(deviations: np.ndarray) -> float:
    """The root mean square deviation of the posterior draws from the estimate."""
    return float(np.sqrt(np.mean(deviations**2)))


def list_warnings(fits: ExperimentFit) -> list[str]:
    """The warnings of the measurement model and of each group's fit, without duplicates."""
    messages = [message for fit in fits.by_group.values() for message in fit.warnings]
    measurement, scale = fits.measurement, compute_common_scale(fits)
    if scale[1] / scale[0] > _MAX_SCALE_RATIO:
        has_windows = measurement.counts.count_windows(np.flatnonzero(measurement.counts.pulse)) > 1
        remedy = "Durations that differ more" if has_windows else "A second duration"
        messages.append(
            f"This design does not determine the label well, so {_describe_scale(scale)}. Their "
            f"intervals include that, and their order does not depend on it. {remedy} would "
            "measure it. If you know the labeling, give efficiency= and lag=."
        )
    if measurement.selected.dropout and measurement.estimate.dropout > _MAX_DROPOUT:
        messages.append(
            "The totals of fast genes fall with the labeling time, as they do if "
            f"{measurement.estimate.dropout:.0%} of the labeled RNA is lost in handling or "
            "mapping. The counts are corrected for that. If transcription was inhibited in the "
            "labeled samples instead, pass dropout=0."
        )
    if not measurement.converged:
        messages.append(
            "The fit of the measurement model did not converge, so the labeled fractions may "
            "contradict the durations. Run check_labels, or give efficiency= and lag=."
        )
    return list(dict.fromkeys(messages))


def log_summary(loaded: LoadedExperiment, fits: ExperimentFit, statuses: np.ndarray) -> None:
    durations = _get_fitted_durations(fits)
    duration_range = f"{durations[0]:.3g}" + (f" to {durations[-1]:.3g}" * (len(durations) > 1))
    status_counts = ", ".join(f"{count} {name}" for name, count in Counter(statuses).most_common())
    row_count = np.count_nonzero(fits.study.grouping.group >= 0)
    logger.info(
        f"Fitted {row_count} {'bulk samples' if loaded.size_factors.bulk else 'cells'} by "
        f"method={fits.estimator.name!r}, from the layers {', '.join(loaded.roles.values())}.\n"
        f"  Durations: {duration_range} h. Rates are per hour. "
        f"Size factors: {loaded.size_factors.source}.\n"
        f"  Labels: {_describe_labeling(loaded, fits)}.\n"
        f"  Common scale: {_describe_scale(compute_common_scale(fits))}.\n"
        f"  Genes{' in all groups' * (len(fits.by_group) > 1)}: {status_counts}."
    )
    for message in list_warnings(fits):
        logger.warning(message)


def _get_fitted_durations(fits: ExperimentFit) -> np.ndarray:
    durations = fits.estimator.get_durations(fits.study.experiment)
    return np.unique(durations[fits.study.grouping.group >= 0])


def _describe_scale(scale: tuple[float, float]) -> str:
    return f"all half-lives may be {1 / scale[1]:.2f} to {1 / scale[0]:.2f} times those reported"


def _describe_labeling(loaded: LoadedExperiment, fits: ExperimentFit) -> str:
    settings, measurement = build_fit_settings(loaded, fits), fits.measurement
    is_unspecified = dict(
        zip(("efficiency", "lag"), loaded.corrections.request.allowed, strict=True)
    )
    phrases = []
    for name in ("background", "efficiency", "lag", "washout_delay", "dropout"):
        unit = " h" * (name in _HOUR_PARAMETERS)
        if name == "efficiency" and measurement.is_bounded:
            source = "from the fastest RNA"
        elif getattr(measurement.selected, name):
            source = f"estimated, within {2 * settings[f'{name}_error']:.2g}{unit}"
        elif (
            name in ("background", "efficiency")
            and loaded.corrections.request.efficiency_error.any()
        ):
            source = "from the conversion counts"
        elif name not in is_unspecified and not settings[name]:
            continue
        elif name == "background" and loaded.corrections.request.estimates_background:
            source = "from the controls"
        elif getattr(measurement.tested, name):
            source = "the data show no other"
        elif is_unspecified.get(name):
            source = f"assumed: {_explain_assumption(loaded)}"
        else:
            source = "given with the data"
        phrases.append(
            f"{name.replace('_', ' ')} {_format_setting(settings[name])}{unit} ({source})"
        )
    if measurement.selected.samples:
        efficiency = measurement.sample_efficiency[~measurement.counts.is_control]
        phrases.append(f"efficiency by sample {efficiency.min():.2f} to {efficiency.max():.2f}")
    if measurement.gene_efficiency_sd:
        phrases.append(f"genes differ in efficiency by {measurement.gene_efficiency_sd:.0%}")
    return "; ".join(phrases)


def _explain_assumption(loaded: LoadedExperiment) -> str:
    if loaded.experiment.select_genes(None).n_genes < MIN_GENE_COUNT:
        return "too few genes to measure it. Keep all genes, and choose some with genes="
    return "this design and method cannot measure it"


def _format_setting(setting: str | float) -> str:
    return f"from obs[{setting!r}]" if isinstance(setting, str) else f"{setting:.3g}"
