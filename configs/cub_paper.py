"""The ReFilled paper's cross-task recipe on CUB, 100 classes to 100 others with MobileNets. Needs a GPU."""

from kd_jax.configs import _fields, cifar100_paper
from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    image_fields = {"size": 256, "crop": 0.875, "resize": "crop", "augment": "resized_crop"}
    return _fields.derive_config(
        cifar100_paper.get_config(),
        __name__,
        # The paper splits each class 70/30. Set data.source to CUB's `images` directory: TFDS has a different split.
        data={"source": "", "classes": ("100:",), "test": 0.3, **image_fields},
        teacher={"model": "mobilenet_1.0", "classes": (":100",), "train": {"batch_size": 128}},
        student={"model": "mobilenet_1.0"},
        train={"batch_size": 128},
    )
