"""Meta-learn to classify new classes from a few images, or to fit sinusoids."""

from kd_jax.configs import _fields
from ml_collections import ConfigDict, config_dict

_FIVE_WAY_TRAIN_FIELDS = {"ways": 5, "queries": 3, "batch_size": 8}
# The first inner step updates only the output layer, whose weights are initially equal for all classes.
_MAML_PRESET = {"model": "none", "train": {"learning_rate": 0.02}, "inner": {"steps": 2, "learning_rate": 0.004}}
_THREE_STEP_PRESET = {"inner": {"steps": 3}}
# The Omniglot 5-way settings of Finn et al., 2017.
_MAML_PAPER_PRESET = {
    "method": "maml",
    "model": "none",
    "per_class_outputs": True,
    "transductive": True,
    "data": {"augment": "none"},
    "train": {
        "steps": 60_000,
        "batch_size": 32,
        "ways": 0,
        "queries": 1,
        "optimizer": "adamw",
        "learning_rate": 0.001,
        "weight_decay": 0.0,
        "schedule": "constant",
        "warmup": 0.0,
    },
    "inner": {"steps": 1, "test_steps": 3, "learning_rate": 0.4},
}
_RECURRENT_PRESET = {"pretraining": 0.5, "train": {"ways": 0, "batch_size": 64, "clip": 1.0}}


def get_config() -> ConfigDict:
    return _fields.create_base_config(
        "few_shot",
        __name__,
        data={
            "source": "",
            **_fields.SOURCE_OPTIONS,
            "classes": (),
            "val_classes": (),
            "test_classes": (),
            "per_class": 0,
            "rotations": "auto",
            "size": 0,
            "resize": "",
            "crop": 1.0,
            "augment": "auto",
        },
        method="protonet",
        model="auto",
        frozen=False,
        pretraining=0.0,
        ways=5,
        shots=1,
        queries=15,
        episodes=1000,
        # batch_size counts tasks. If ways or shots is 0, training uses the evaluation value.
        train=_fields.create_train_fields(
            steps=2000,
            batch_size=1,
            learning_rate=0.01,
            backbone_learning_rate=1e-5,
            ways=40,
            shots=0,
            queries=2,
            seed=config_dict.placeholder(int),
        ),
        inner={"steps": 1, "test_steps": 0, "learning_rate": config_dict.placeholder(float)},
        adapt_backbone=False,
        per_class_outputs=False,
        transductive=False,
        full_context=False,
        presets={
            "maml": _MAML_PRESET,
            "maml_paper": _MAML_PAPER_PRESET,
            "fomaml": _MAML_PRESET | {"inner": {"steps": 1, "learning_rate": 0.004}},
            "meta_lstm": _THREE_STEP_PRESET,
            "platipus": _THREE_STEP_PRESET,
            "relation": {"model": "relation_conv4_32", "train": _FIVE_WAY_TRAIN_FIELDS | {"learning_rate": 0.005}},
            "parn": {"model": "deformable_conv4_32", "train": _FIVE_WAY_TRAIN_FIELDS | {"learning_rate": 0.005}},
            "lstm": _RECURRENT_PRESET,
            "mann": _RECURRENT_PRESET,
            "snail": {"train": _FIVE_WAY_TRAIN_FIELDS | {"ways": 0, "learning_rate": 0.005, "clip": 1.0}},
        },
    )
