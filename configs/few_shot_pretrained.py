"""Meta-train a pretrained backbone on small episodes, at a learning rate that preserves its features."""

from kd_jax.configs import _fields, few_shot
from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return _fields.derive_config(
        few_shot.get_config(),
        __name__,
        method="ridge",
        model="facebook/dinov2-small",
        train={"steps": 500, "ways": 5, "queries": 3, "optimizer": "adamw", "learning_rate": 0.001, "clip": 1.0},
    )
