"""Fit a router over several domains, which predicts both the domain and the label."""

from kd_jax.configs import _fields
from ml_collections import ConfigDict, config_dict


def get_config() -> ConfigDict:
    return _fields.create_base_config(
        "router",
        __name__,
        domains=(),
        method="auto",
        experts=("vgg_16", "resnet_8", "repvgg_16"),
        saved_experts=(),
        screening=True,
        false_rejection=0.0,
        unseen=(),
        # Networks trained from scratch have a fixed input shape, so that adding a domain does not change the others.
        data={
            **_fields.SOURCE_OPTIONS,
            "size": 32,
            "channels": 3,
            "resize": "crop",
            "augment": "auto",
            **_fields.MIXING_FIELDS,
            "balance": "auto",
            "per_class": 0,
            "validation": 0.1,
            "test": 0.2,
        },
        smoothing=0.05,
        train=_fields.create_train_fields(steps=800),
        gate={
            "backbone": "auto",
            "size": 0,
            "per_class": 100,
            "model": "auto",
            "train": _fields.create_train_fields(steps=2000),
        },
        student={
            "model": "",
            "size": 0,
            "blends": config_dict.placeholder(int),
            "train": _fields.create_automatic_train_fields(),
        },
    )
