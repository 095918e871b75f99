"""Formatting the metrics of results.json for the console and the report."""

from collections.abc import Mapping
from typing import Any

from kd_jax.data.balancing import MIN_IMBALANCE_RATIO
from kd_jax.metrics import INTERVAL_SUFFIXES

_BOOLEAN_METRICS = ("transductive", "collapsed", "teacher_used")
_NON_FRACTION_SUFFIXES = ("mse", "seconds", "megabytes", "imbalance_ratio")
# Below `MIN_IMBALANCE_RATIO`, balanced accuracy is shown only if it differs from accuracy by this amount.
_MIN_ACCURACY_DIFFERENCE = 0.005


def format_metric(metric_name: str, metric_value: float) -> str:
    """Formats the metric `metric_name`: a fraction as a percentage; a count, error, duration or size as a number."""
    if metric_name.endswith("_count"):
        return f"{metric_value:,.0f}"
    is_fraction = not metric_name.removesuffix("_low").removesuffix("_high").endswith(_NON_FRACTION_SUFFIXES)
    return f"{metric_value:.1%}" if is_fraction else f"{metric_value:.3g}"


def _format_interval(metric_name: str, metrics: Mapping[str, float]) -> str:
    """Returns the interval and sample size of the metric `metric_name`, if `metrics` has them."""
    sample_size, lower_bound, upper_bound = (metrics.get(metric_name + suffix) for suffix in INTERVAL_SUFFIXES)
    descriptions = []
    if lower_bound is not None and upper_bound is not None:
        descriptions.append(
            f"95% CI {format_metric(metric_name, lower_bound)} to {format_metric(metric_name, upper_bound)}"
        )
    if sample_size is not None:
        descriptions.append(f"n={sample_size:,.0f}")
    return ", ".join(descriptions)


def _find_balanced_accuracy(metric_name: str, metrics: Mapping[str, float]) -> str | None:
    """Returns PREFIXbalanced_accuracy if `metric_name` is PREFIXaccuracy and its classes are unequal."""
    prefix = metric_name.removesuffix("accuracy")
    if prefix == metric_name or (balanced_name := f"{prefix}balanced_accuracy") not in metrics:
        return None
    is_imbalanced = metrics.get(f"{prefix}imbalance_ratio", 1) >= MIN_IMBALANCE_RATIO
    is_different = abs(metrics[balanced_name] - metrics[metric_name]) >= _MIN_ACCURACY_DIFFERENCE
    return balanced_name if is_imbalanced or is_different else None


def format_summary_entries(run_results: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """Maps the title of each summary metric in results.json to its formatted (value, interval and sample size)."""
    metrics, summary_names = run_results["metrics"], run_results["headlines"]
    metric_names = {}
    for title, summary_name in summary_names.items():
        if summary_name in metrics:
            metric_names[title] = summary_name
            if (balanced_name := _find_balanced_accuracy(summary_name, metrics)) not in (None, *summary_names.values()):
                metric_names[f"{title}, balanced"] = balanced_name
    return {
        title: (format_metric(metric_name, metrics[metric_name]), _format_interval(metric_name, metrics))
        for title, metric_name in metric_names.items()
    }


def format_summary_metrics(run_results: Mapping[str, Any]) -> dict[str, str]:
    """Formats a run's summary metrics, with balanced accuracy after accuracy if the classes are unequal.

    Args:
        run_results: The content of results.json. A metric NAME is qualified by NAME_count, NAME_low and NAME_high if
            `run_results["metrics"]` has them.

    Returns:
        A mapping from each title to text such as "53.3% (95% CI 40.9% to 65.4%, n=60)".
    """
    summary_entries = format_summary_entries(run_results)
    return {
        title: f"{value_text} ({interval_text})" if interval_text else value_text
        for title, (value_text, interval_text) in summary_entries.items()
    }


def format_metric_rows(metrics: Mapping[str, float]) -> list[list[str]]:
    """Returns one [name, value, interval and sample size] table row per metric."""
    interval_keys = {metric_name + suffix for metric_name in metrics for suffix in INTERVAL_SUFFIXES}
    return [
        [
            metric_name,
            ("no", "yes")[bool(metric_value)]
            if metric_name in _BOOLEAN_METRICS
            else format_metric(metric_name, metric_value),
            _format_interval(metric_name, metrics),
        ]
        for metric_name, metric_value in metrics.items()
        if metric_name not in interval_keys
    ]
