"""Every method with its defaults on Omniglot's Vinyals split, 5-way 1-shot. `protonet` runs 5-way and 20-way."""

from kd_jax.meta import HEADS
from kd_jax.recipes import Sweep

OVERRIDES = {"data.source": "data/omniglot", "report": False}
METRICS = ("accuracy", "ci95", "validation_accuracy", "calibration_error")


def get_sweep(methods="all"):
    """Returns the Omniglot sweep. `methods` is "all" (every head) or "protonet" (5 and 20 ways)."""
    grid = {"ways": (5, 20)} if methods == "protonet" else {"method": tuple(HEADS)}
    return Sweep("few_shot", OVERRIDES, grid=grid, seeds=(0,), metrics=METRICS)
