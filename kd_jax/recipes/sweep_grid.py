"""The definition of a sweep: cases, a grid of overrides, and seeds."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from kd_jax.errors import UserError
from kd_jax.fingerprint import compute_fingerprint
from kd_jax.plugins import call_file
from kd_jax.recipes.config import load_config

_MAX_SLUG_LENGTH = 60


class SweepRun(NamedTuple):
    """One run of a sweep: the labels of its table row, and `config`, which is `load_config(source, overrides)`."""

    labels: dict[str, Any]
    config: ConfigDict
    source: str
    overrides: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Sweep:
    """The Cartesian product of `cases`, `grid` and `seeds`. An experiment file's `get_sweep()` returns one.

    Attributes:
        config: A built-in config's name, or a config file.
        overrides: The config overrides of all runs.
        cases: Maps a table row's title to its overrides, which may include another "config".
        grid: Maps a config field to its values.
        seeds: The seeds of each row.
        metrics: The table's columns. By default, the runs' primary metrics.
        table_cells: `report.TableCell`s that arrange the cases as a two-way table with published values. By default
            each case is one row.
    """

    config: str
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    cases: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    grid: Mapping[str, Sequence[Any]] = dataclasses.field(default_factory=dict)
    seeds: Sequence[int] = (0, 1, 2)
    metrics: Sequence[str] = ()
    table_cells: Sequence[Sequence[Any]] = ()

    def create_runs(self, overrides: Mapping[str, Any]) -> dict[str, SweepRun]:
        """Loads every run's config, so that an invalid one is reported before any training.

        Args:
            overrides: These take precedence over `self.overrides`, but not over a case or the grid.

        Returns:
            The runs by the relative path of their directories.
        """
        runs = {}
        seeds = [overrides["seed"]] if "seed" in overrides else self.seeds
        cases, grid_points = (self.cases or {"": {}}).items(), itertools.product(*self.grid.values())
        for seed, (case, case_overrides), grid_values in itertools.product(seeds, cases, grid_points):
            grid_point = dict(zip(self.grid, grid_values))
            labels = ({"case": case} if case else {}) | grid_point
            fields = {**self.overrides, **overrides, **case_overrides, **grid_point, "seed": seed}
            source = fields.pop("config", self.config)
            slug = re.sub(r"[^\w.+=]+", "-", " ".join(map(str, labels.values())))[-_MAX_SLUG_LENGTH:].strip("-.")
            run_name = f"{slug or 'run'}-{compute_fingerprint(labels)[:4]}/seed{seed}"
            runs[run_name] = SweepRun(labels, load_config(source, fields), source, fields)
        return runs


def load_sweep(experiment: str | Path) -> Sweep:
    """Returns `get_sweep()` of a file, or `get_sweep(ARGUMENT)` for FILE:ARGUMENT, such as "ablation.py:full"."""
    experiment_path, *arguments = re.split(r"(?<=\.py):", str(experiment), maxsplit=1)
    if not Path(experiment_path).is_file():
        raise UserError(f"The experiment file {experiment_path} does not exist.")
    if not isinstance(sweep_definition := call_file(Path(experiment_path), "get_sweep", *arguments), Sweep):
        raise UserError(
            f"get_sweep() in {experiment_path} must return a kd_jax.recipes.Sweep, "
            f"got {type(sweep_definition).__name__}."
        )
    return sweep_definition
