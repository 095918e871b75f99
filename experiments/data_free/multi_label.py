"""Merges two multi-label teachers: the default or an ablation on scenes, or the default on clothing."""

from kd_jax.recipes import Sweep

SCENES_OVERRIDES = {
    "teachers": ["runs/teachers/scenes_even", "runs/teachers/scenes_odd"],
    "labels": "digit0,digit1,digit2,digit3,digit4,bag,boot,coat,dress,sandal,sneaker,trouser",
    "data.source": "data/scenes/scenes.csv",
}
CLOTHING_OVERRIDES = {
    "teachers": ["runs/teachers/clothing_1", "runs/teachers/clothing_2"],
    "labels": "bag,coat,dress,jeans,suit,pants,skirt,sunglasses",
    "data.source": "data/clothing/tags.csv",
    "train.steps": 600,
}
STUDENT_CASES = {
    "logits only, random weights": {"feature_weight": 0.0, "student.warm_start": False},
    "feature matching, warm start": {"feature_weight": 15.0, "student.warm_start": True},
}
ABLATION_CASES = {
    "dual GAN": {},
    "without the discrete loss": {"generator.weights.discrete": 0.0},
    "without the image stream": {"dual_gan.image_stream": 0.0},
    "without the feature stream": {"dual_gan.feature_stream": 0.0},
}


def get_sweep(task="default"):
    """Returns the multi-label merging sweep. `task` is "default", "student", "ablation" or "clothing"."""
    overrides, cases = {
        "default": (SCENES_OVERRIDES, {}),
        "student": (SCENES_OVERRIDES | {"train.steps": 100}, STUDENT_CASES),
        "ablation": (SCENES_OVERRIDES | {"method": "dual_gan"}, ABLATION_CASES),
        "clothing": (CLOTHING_OVERRIDES, {}),
    }[task]
    metrics = ("map", "teacher_map", "flops_share")
    return Sweep("data_free", overrides | {"report": False}, cases, seeds=(0,), metrics=metrics)
