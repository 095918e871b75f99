"""The standard CIFAR-100 distillation protocol of RepDistiller, by default ResNet-32x4 to ResNet-8x4. Needs a GPU."""

from kd_jax.configs import _fields, distill
from ml_collections import ConfigDict

_TRAIN_FIELDS = {
    "steps": 0,
    "epochs": 240,
    "batch_size": 64,
    "accumulation_steps": 1,
    "optimizer": "sgd",
    "nesterov": False,
    "learning_rate": 0.05,  # The protocol uses 0.01 for MobileNet and ShuffleNet students.
    "weight_decay": 5e-4,
    "schedule": "step",
    "milestones": (150 / 240, 180 / 240, 210 / 240),  # As fractions, they scale with `epochs`.
    "warmup": 0.0,
    "clip": 0.0,
    "ema_decay": 0.0,
}


def get_config() -> ConfigDict:
    return _fields.derive_config(
        distill.get_config(),
        __name__,
        data={
            "source": "cifar100",
            "validation": 0.0,
            "size": 32,
            "augment": "cifar",
            "mixup": 0.0,
            "cutmix": 0.0,
            "balance": "false",
            "unlabelled": "",
            "blends": 0,
        },
        teacher={
            "source": "",
            "size": 0,
            "online": True,
            "model": "resnet32x4",
            "augment": "cifar",
            "train": _TRAIN_FIELDS,
        },
        student={"model": "resnet8x4"},
        method="kd",
        guard=False,
        baseline=False,
        final_fit=False,
        smoothing=0.0,
        train=_TRAIN_FIELDS,
    )
