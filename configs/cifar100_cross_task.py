"""Cross-task distillation from 50 CIFAR-100 classes to the other 50, with 30 images per class. Sized for a CPU."""

from kd_jax.configs import _fields, distill
from ml_collections import ConfigDict

_MUON_FIELDS = {"optimizer": "muon", "weight_decay": 0.1}


def get_config() -> ConfigDict:
    return _fields.derive_config(
        distill.get_config(),
        __name__,
        data={
            "source": "cifar100",
            "classes": ("50:",),
            "per_class": 30,
            "validation": 0.0,
            "unlabelled": "teacher",
            "blends": 0,
        },
        teacher={
            "source": "",
            "model": "small_32",
            "classes": (":50",),
            "augment": "cifar",
            "train": _MUON_FIELDS | {"steps": 3000, "batch_size": 96, "learning_rate": 0.03},
        },
        student={"model": "small_16"},
        method="refilled+2*embedding",
        final_fit=False,
        train=_MUON_FIELDS | {"steps": 1000, "batch_size": 64, "learning_rate": 0.02},
    )
