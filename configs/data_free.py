"""Merge saved teachers into one student, with no images."""

from kd_jax.configs import _fields
from ml_collections import ConfigDict, config_dict

_NON_PAPER_LOSSES = ("drawn", "statistics", "adversarial", "pixel_spread", "embedding_spread")
_PAPER_WEIGHTS = dict.fromkeys(_NON_PAPER_LOSSES, 0.0) | {"one_hot": 1.0, "activation": 0.1, "tone": 5.0}
# The baselines and the papers' methods train a randomly initialized student on the teachers' logits only.
_LOGITS_ONLY = {"student": {"warm_start": False}, "feature_weight": 0.0}
_BASELINE = _LOGITS_ONLY | {"calibrate": False}


def get_config() -> ConfigDict:
    """Returns the default config of the `data_free` recipe."""
    return _fields.create_base_config(
        "data_free",
        __name__,
        teachers=(),
        labels=(),
        method="inversion",
        calibrate=True,
        # If unset, warm_start and feature_weight are enabled for softmax teachers only.
        student={"model": "auto", "warm_start": config_dict.placeholder(bool)},
        budget=0.6,
        temperature=4.0,
        feature_weight=config_dict.placeholder(float),
        augment="auto",
        train=_fields.create_train_fields(steps=2000, learning_rate=0.04, weight_decay=0.02),
        generator={
            "width": 8,
            "replay": 500,
            "label_rate": 0.15,
            "weights": {
                "one_hot": 0.0,
                "activation": 0.0,
                "entropy": 0.0,
                "discrete": 0.0,
                "tone": 0.0,
                "drawn": 0.2,
                "statistics": 10.0,
                "adversarial": 2.0,
                "pixel_spread": 1.0,
                "embedding_spread": 2.0,
            },
            "train": _fields.create_train_fields(
                steps=500, batch_size=32, learning_rate=0.03, weight_decay=0.0, schedule="constant"
            ),
        },
        dual_gan={"image_stream": 1.0, "feature_stream": 1.0, "teacher_weights": ()},
        # Optional real images: the student is trained on transfer.source, and evaluated on data.source.
        transfer={"source": ""},
        data={"source": "", **_fields.SOURCE_OPTIONS, **_fields.MIXING_FIELDS},
        presets={
            "noise": _BASELINE,
            "images": _LOGITS_ONLY,
            "dafl": {
                **_BASELINE,
                "temperature": 1.0,
                "augment": "none",
                "generator": {
                    "replay": 1,
                    "train": {"batch_size": 64},
                    "weights": _PAPER_WEIGHTS | {"entropy": 2.17},
                },
            },
            "dual_gan": {
                **_BASELINE,
                "budget": 0.0,
                "generator": {
                    "train": {"steps": 300, "batch_size": 64},
                    "weights": _PAPER_WEIGHTS | {"entropy": 0.5, "discrete": 8.0},
                },
            },
        },
    )
