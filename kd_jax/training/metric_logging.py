"""Averaging per-step metrics into log records, and detecting non-finite values."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from kd_jax.errors import UserError

type LogRecord = dict[str, Any]

_RECORD_COUNT = 100


def make_non_finite_error(stage_name: str, quantity: str, step: int) -> UserError:
    """Returns the error for a NaN or infinite `quantity` at `step`."""
    return UserError(
        f"In {stage_name}, {quantity} is not finite at step {step}. Any earlier checkpoint is kept. "
        "Reduce learning_rate or the loss weight."
    )


class MetricsAccumulator:
    """Averages per-batch metrics into about 100 records, independently of how batches are grouped into calls.

    Args:
        stage_name: The stage's name in error messages.
        steps: The number of updates in the stage.
        accumulation_steps: Batches per update.
        evaluation_steps: Additional steps at which a record is logged.
        log: Called with each record.

    Attributes:
        records: The records that have been logged.
    """

    def __init__(
        self,
        stage_name: str,
        steps: int,
        accumulation_steps: int,
        evaluation_steps: Collection[int],
        log: Callable[[LogRecord], None],
    ) -> None:
        self._stage_name, self._accumulation_steps, self._log = stage_name, accumulation_steps, log
        log_interval = max(1, steps // _RECORD_COUNT)
        logged_steps = {*range(log_interval, steps, log_interval), steps, *evaluation_steps}
        self._record_boundaries = np.array(sorted(logged_steps)) * accumulation_steps
        self._sums: Any = 0.0
        self._summed_count = 0
        self.records: list[LogRecord] = []

    def _accumulate_metrics(self, batch_metrics: np.ndarray) -> None:
        self._sums = self._sums + batch_metrics.sum(0, np.float64)
        self._summed_count += len(batch_metrics)

    def add_metrics(
        self,
        start: int,
        metric_names: Sequence[str],
        batch_metrics: np.ndarray,
        evaluate: Callable[[int], dict[str, float]],
    ) -> None:
        """Adds the metrics of consecutive batches, and logs the records that they complete.

        Args:
            start: The number of earlier batches.
            metric_names: The name of each metric.
            batch_metrics: [batches, metrics].
            evaluate: Maps a record's step to additional metrics.

        Raises:
            UserError: If a value is not finite, after the records before it are logged.
        """
        is_finite = np.isfinite(batch_metrics)
        finite_count = len(batch_metrics) if is_finite.all() else int(is_finite.all(1).argmin())
        first_index, last_index = np.searchsorted(self._record_boundaries, (start, start + finite_count), "right")
        offset = 0
        for boundary in self._record_boundaries[first_index:last_index].tolist():
            self._accumulate_metrics(batch_metrics[offset : boundary - start])
            offset, step = boundary - start, boundary // self._accumulation_steps
            metric_means = dict(zip(metric_names, (self._sums / self._summed_count).tolist()))
            self._sums, self._summed_count = 0.0, 0
            self.records.append({"step": step} | metric_means | evaluate(step))
            self._log(self.records[-1])
        self._accumulate_metrics(batch_metrics[offset:finite_count])
        if finite_count < len(batch_metrics):
            non_finite_names = [
                metric_name for metric_name, is_valid in zip(metric_names, is_finite[finite_count]) if not is_valid
            ]
            term_name = min(
                non_finite_names, key=lambda metric_name: metric_name == "loss"
            )  # Report a loss term in preference to the total, "loss".
            raise make_non_finite_error(
                self._stage_name, term_name, (start + finite_count) // self._accumulation_steps + 1
            )

    def serialize(self) -> dict[str, Any]:
        """Returns the records and the partial sums, as JSON values."""
        return {"rows": list(self.records), "sums": np.asarray(self._sums).tolist(), "count": self._summed_count}

    def restore(self, saved_state: dict[str, Any]) -> None:
        """Continues from the result of `serialize`, and logs its records again."""
        self.records = saved_state["rows"]
        self._sums, self._summed_count = np.array(saved_state.get("sums", 0.0)), saved_state.get("count", 0)
        for record in self.records:
            self._log(record)
