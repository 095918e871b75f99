"""Progress of a long operation: a bar on a terminal, and periodic log lines otherwise."""

import logging
import os
import time
from typing import Self

from tqdm import tqdm

logger = logging.getLogger(__name__)


class Progress:
    """A context manager that reports the throughput and remaining time of an operation.

    If standard error is not a terminal, it logs a line every `KD_JAX_PROGRESS_SECONDS` (default 30).

    Args:
        description: The operation.
        total_count: The number of units to process.
        unit: The plural name of the unit, such as "steps".
        initial_count: The number of units that were processed earlier.
        is_enabled: If False, nothing is reported.
    """

    def __init__(
        self, description: str, total_count: int, unit: str, *, initial_count: int = 0, is_enabled: bool = True
    ) -> None:
        self._name, self._total_count, self._unit, self._completed_count = description, total_count, unit, initial_count
        self._bar = tqdm(
            desc=description,
            initial=initial_count,
            total=total_count,
            disable=None if is_enabled else True,
            leave=False,
        )
        self._should_log = is_enabled and self._bar.disable
        self._log_interval_seconds = float(os.environ.get("KD_JAX_PROGRESS_SECONDS", 30))
        self._last_log_time = time.monotonic()
        self._first_update: tuple[float, int] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._bar.close()

    def update(self, increment: int, status: str = "") -> None:
        """Adds `increment` processed units. `status` is shown after the timing."""
        current_time = time.monotonic()
        self._completed_count += increment
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update(increment)
        if self._first_update is None:  # The first update includes compilation, so the throughput is measured from it.
            self._first_update = current_time, self._completed_count
        elif self._should_log and current_time - self._last_log_time >= self._log_interval_seconds:
            throughput = (self._completed_count - self._first_update[1]) / max(
                current_time - self._first_update[0], 1e-9
            )
            remaining_time = tqdm.format_interval((self._total_count - self._completed_count) / throughput)
            progress_text = f"{self._completed_count:,} of {self._total_count:,} {self._unit}"
            throughput_text = f"{throughput:,.{1 if throughput >= 1 else 3}f} {self._unit}/s"
            line = f"{self._name}: {progress_text}, {throughput_text}, {remaining_time} left"
            logger.info("%s", f"{line}, {status}" if status else line)
            self._last_log_time = current_time
