"""Few-shot regression of sinusoids, with MAML and its variants."""

from kd_jax.configs import _fields, few_shot
from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = _fields.derive_config(
        few_shot.get_config(),
        __name__,
        data={"source": "sinusoid"},
        method="maml",
        shots=10,
        queries=100,
        train={
            "steps": 10_000,
            "batch_size": 32,
            "queries": 10,
            "learning_rate": 0.005,
            "weight_decay": 0.0,
            "clip": 10.0,
        },
        inner={"steps": 1, "test_steps": 10, "learning_rate": 0.01},
    )
    config.presets = ConfigDict(
        {"meta_lstm": {"inner": {"steps": 3, "test_steps": 3}, "train": {"steps": 1000, "batch_size": 8}}}
    )
    return config
