"""The components that `kd-jax list` prints."""

from kd_jax import distill, meta, models
from kd_jax.recipes import data_free, list_builtin_configs, router
from kd_jax.recipes.distill import TEACHER_ONLY


def list_components() -> dict[str, dict[str, str]]:
    """Returns section title -> name -> description."""
    return {
        "Configs": {
            config_name: module.__doc__.splitlines()[0] for config_name, module in list_builtin_configs().items()
        },
        "Methods": {
            "distill": ", ".join([*distill.get_builtin_methods(), "refilled_paper", *TEACHER_ONLY]),
            "data_free": ", ".join(data_free.METHODS),
            "router": ", ".join(router.METHODS),
            "few_shot": ", ".join(meta.HEADS),
            "few_shot_segmentation": ", ".join(meta.SEGMENTERS),
        },
        "Models": {
            "architectures": ", ".join(models.ARCHITECTURES) + " (replace each capital letter with a number)",
            "pretrained": (
                "timm's MobileNetV2 to V4, EfficientNet, ConvNeXt, ResNet and ViT; transformers' ViT, ResNet and DINOv2"
            ),
            "other teachers": "an ONNX or weights file, other hub models with the [torch] extra, or FILE.py:NAME",
        },
        "Datasets": {
            "digits": "scikit-learn's 8x8 digits, which need no download",
            "a path": "class directories, IDX files, an Omniglot tree, a CSV of labelled images, or images with masks",
            "a TFDS name": "cifar100, caltech_birds2011, voc/2007, ...; the first use needs the [tensorflow] extra",
        },
    }
