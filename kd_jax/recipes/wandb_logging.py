"""Logging a run to Weights & Biases."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from kd_jax.errors import UserError, import_extra, summarize_error
from kd_jax.training.metric_logging import LogRecord


class WandbLogger:
    """A context manager for one W&B run, which receives the config, the log records and the final metrics.

    The W&B run starts at the first record, so a run that fails validation creates none. wandb's environment variables,
    such as `WANDB_MODE` and `WANDB_ENTITY`, apply.

    Args:
        project: The W&B project.
        directory: The run directory. wandb writes to its subdirectory "wandb".
        config_values: The config, as nested dictionaries.
        next_log: Also receives each record.
        is_buffered: Whether to send the records only with the final metrics. A sweep restarts the runs that train
            jointly, and each restart would otherwise create another W&B run.
    """

    def __init__(
        self,
        project: str,
        directory: Path,
        config_values: Mapping[str, Any],
        next_log: Callable[[LogRecord], None],
        *,
        is_buffered: bool = False,
    ) -> None:
        self._wandb = import_extra("wandb", "wandb")
        self._project, self._directory, self._config_values = project, directory, config_values
        self._next_log, self._is_buffered = next_log, is_buffered
        self._run: Any = None
        self._pending_records: list[LogRecord] = []
        self._stage_names: set[str] = set()

    def _start_run(self) -> Any:
        try:
            return self._wandb.init(
                project=self._project,
                name="/".join(self._directory.parts[-2:]),
                dir=self._directory,
                config=dict(self._config_values),
                reinit="create_new",
                settings={"console": "off"},
            )
        except self._wandb.Error as error:
            raise UserError(
                f"Cannot start a run in the W&B project config.wandb={self._project!r}: {summarize_error(error)} "
                "Set WANDB_MODE=offline to log without a connection."
            ) from error

    def _flush_records(self) -> None:
        self._run = self._run or self._start_run()
        for record in self._pending_records:
            stage_name = record["stage"]
            if stage_name not in self._stage_names:  # Each stage counts its steps from 0.
                self._stage_names.add(stage_name)
                self._run.define_metric(f"{stage_name}/*", step_metric=f"{stage_name}/step")
            self._run.log(
                {
                    f"{stage_name}/{metric_name}": metric_value
                    for metric_name, metric_value in record.items()
                    if metric_name != "stage"
                }
            )
        self._pending_records.clear()

    def log_record(self, record: LogRecord) -> None:
        """Logs each entry of a training record as STAGE/NAME."""
        self._next_log(record)
        self._pending_records.append(record)
        if not self._is_buffered:
            self._flush_records()

    def log_summary(self, metrics: Mapping[str, float]) -> None:
        """Adds the `metrics` of results.json to the W&B run's summary."""
        self._flush_records()
        self._run.summary.update(dict(metrics))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._run:
            self._run.finish(exit_code=int(error_type is not None))
