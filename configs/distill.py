"""Distil a pretrained model into a small one, on a custom image dataset."""

from kd_jax.configs import _fields
from ml_collections import ConfigDict, config_dict

# Ye, Lu and Zhan's recipe, as in their first public code.
PAPER_FIELDS = {
    "guard": False,
    "final_fit": False,
    "smoothing": 0.0,
    "data": {"blends": 0},
    "teacher": {"online": True},
    "train": _fields.SGD_FIELDS,
    "refilled": {"first_stage": 0.5, "weight": 10.0, "decay": 10.0, "centres": "batch", "teacher_length": 0.0},
}


def get_config() -> ConfigDict:
    return _fields.create_base_config(
        "distill",
        __name__,
        data=_fields.create_data_fields(unlabelled="", unlabelled_count=0, blends=config_dict.placeholder(int)),
        teacher={
            "source": "auto",
            "module": "",
            "architecture": "",
            "metadata": "",
            "size": 0,
            "online": False,
            "finetune_rate": 1e-3,
            # If `source` is empty, a teacher is trained first with these fields.
            "model": "small_32",
            "classes": (),
            "per_class": 0,
            "disjoint": False,
            "augment": "",
            "seed": 0,
            "train": _fields.create_automatic_train_fields(steps=1500, batch_size=128),
        },
        student={"model": "auto", "max_size_mb": 10.0},
        method="auto",
        refilled={
            "first_stage": 0.1,
            "triplet_weight": 500.0,
            "student_temperature": 4.0,
            "teacher_temperature": 4.0,
            "negatives": "nearest",
            "weight": 10.0,
            "decay": 0.0,
            "temperature": 2.0,
            "score": "dot",
            "centres": "dataset",
            "teacher_length": 20.0,
        },
        guard=True,
        baseline=True,
        final_fit=True,
        smoothing=0.1,
        train=_fields.create_automatic_train_fields(),
        presets={
            "refilled_paper": {"method": "refilled", "student": {"max_size_mb": 1.0}, **PAPER_FIELDS},
        },
    )
