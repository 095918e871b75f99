"""The ReFilled paper's CIFAR-100 recipe, WRN-40-2 to WRN-16-2. Needs a GPU."""

from kd_jax.configs import _fields, distill
from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    train_fields = _fields.SGD_FIELDS | {"steps": 0, "batch_size": 512}
    return _fields.derive_config(
        _fields.derive_config(distill.get_config(), __name__, **distill.PAPER_FIELDS),
        __name__,
        data={"source": "cifar100", "validation": 0.0, "augment": "cifar"},
        teacher={"source": "", "model": "wrn_40_2_dropout_0.3", "train": train_fields | {"epochs": 200}},
        student={"model": "wrn_16_2_dropout_0.3"},
        method="refilled",
        final_fit=False,
        train=train_fields | {"epochs": 400},  # 200 epochs per stage.
    )
