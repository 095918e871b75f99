"""Attaching a checkpoint's head and class names to a converted network."""

from collections import Counter
from collections.abc import Mapping, Sequence

from flax import traverse_util

from kd_jax.errors import UserError
from kd_jax.models import Network
from kd_jax.zoo.importers.checkpoint import Checkpoint, FlatVariables
from kd_jax.zoo.model import Model
from kd_jax.zoo.preprocessing import Preprocessing

# A list of names, or a dictionary by decimal index, in which indices may be missing.
type LabelNames = Sequence[str] | Mapping[str, str]


def _list_class_names(checkpoint: Checkpoint, label_names: LabelNames, class_count: int) -> tuple[str, ...]:
    """Returns unique names. A repeated name, such as ImageNet's "crane", gets its index as a suffix."""
    if isinstance(label_names, Mapping):
        default_names = {str(index): f"unnamed_{index}" for index in range(class_count)}
        label_names = list({**default_names, **label_names}.values())
    class_names = list(map(str, label_names))
    if len(class_names) != class_count:
        raise UserError(
            f"Cannot import {checkpoint.source}: its config has {len(class_names)} class names, but its head has "
            f"{class_count} outputs."
        )
    name_counts = Counter(class_names)
    return tuple(
        f"{class_name}_{index}" if name_counts[class_name] > 1 else class_name
        for index, class_name in enumerate(class_names)
    )


def attach_classifier(
    checkpoint: Checkpoint,
    network: Network,
    variables: FlatVariables,
    preprocessing: Preprocessing,
    head_name: str,
    label_names: LabelNames = (),
) -> Model:
    """Returns a model with the checkpoint's head, whose shape gives the number of outputs.

    Args:
        checkpoint: The source of the head's arrays.
        network: The network, whose `outputs` is replaced.
        variables: All variables except those of the head.
        preprocessing: The model's preprocessing.
        head_name: The PyTorch name of the head. If the checkpoint has no such layer, the model has no head.
        label_names: The class names. They are ignored if empty, or if `checkpoint.weights_path` is set.
    """
    class_count = 0
    classes: tuple[str, ...] = ()
    if checkpoint.has_array(f"{head_name}.weight"):
        class_count = checkpoint.get_shape(f"{head_name}.weight")[0]
        variables = variables | checkpoint.take_layers({"head": head_name})
    if class_count and label_names and not checkpoint.weights_path:
        classes = _list_class_names(checkpoint, label_names, class_count)
    return Model(
        network.clone(outputs=class_count), traverse_util.unflatten_dict(variables, "/"), preprocessing, classes
    )
