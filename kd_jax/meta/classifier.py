"""A few-shot learner that is adapted to one support set, as a `zoo.Model` classifier."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax import traverse_util
from jax import Array

from kd_jax import models, zoo
from kd_jax.meta.head import Head
from kd_jax.meta.learner import Learner, select_features

# A string is a dictionary key, and an integer is a tuple index.
type _Path = tuple[str | int, ...]


def _format_parameter_name(path: _Path) -> str:
    return ".".join(map(str, path))


def _restore_tuples(tree: Any) -> Any:
    """Converts each nested dictionary whose keys are integers to a tuple."""
    if not isinstance(tree, dict):
        return tree
    children = {key: _restore_tuples(child) for key, child in tree.items()}
    return tuple(children.values()) if 0 in children else children


class FewShotClassifier(models.Network):
    """Computes `Head.predict` with a stored context. `create_classifier` builds it.

    If the head takes images, the logits are also the embedding, and there are no feature maps.

    Attributes:
        backbone: The learner's backbone, if it has one.
        few_shot_head: The few-shot method.
        array_shapes: The path and shape of each stored array. A path starts with "head" for the head's parameters,
            "context" for the result of `Head.adapt`, or "backbone" for the variables of a backbone that it adapts.
    """

    has_replaceable_head = False
    backbone: nn.Module | None = None
    few_shot_head: Head | None = None
    array_shapes: tuple[tuple[_Path, tuple[int, ...]], ...] = ()

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> models.Outputs:  # type: ignore[override]
        assert self.few_shot_head is not None
        arrays = {
            path: self.param(_format_parameter_name(path), nn.initializers.zeros, shape)
            for path, shape in self.array_shapes
        }
        state = _restore_tuples(traverse_util.unflatten_dict(arrays))
        learner = Learner(self.few_shot_head.unbind()[0], state.get("head", {}))
        if self.backbone and "backbone" not in state:
            outputs = models.call_module(self.backbone, x, train)
            features = select_features(outputs, learner.head.input_kind)
            return outputs._replace(logits=learner.predict(state["context"], features))
        backbone = None
        if self.backbone:
            backbone = zoo.Model(self.backbone.unbind()[0], state["backbone"], None)  # type: ignore[arg-type]
        logits = Learner(learner.head, learner.params, backbone).predict(state["context"], x)
        return models.Outputs(logits, logits)


def create_classifier(learner: Learner, context: Any, classes: Sequence[str]) -> zoo.Model:
    """Combines a learner and one task's context into a model that can be saved, exported and used as a teacher.

    Args:
        learner: An inductive learner that classifies images.
        context: The result of `learner.adapt`: float32 arrays in nested tuples and dictionaries.
        classes: The name of each column of the targets that `learner.adapt` received.

    Returns:
        A model whose logits equal `learner.predict(context, learner.embed(images))`.
    """
    backbone_variables = learner.backbone.variables if learner.backbone else {}
    state, variables = {"head": learner.params, "context": context}, {}
    if learner.has_feature_extractor:
        variables = {
            collection_name: {"backbone": collection}
            for collection_name, collection in backbone_variables.items()
            if collection
        }
    else:
        state["backbone"] = backbone_variables
    arrays = {
        tuple(key.idx if isinstance(key, jax.tree_util.SequenceKey) else key.key for key in path): np.asarray(array)
        for path, array in jax.tree.leaves_with_path(state)
    }
    variables["params"] = variables.get("params", {}) | {
        _format_parameter_name(path): array for path, array in arrays.items()
    }
    module = FewShotClassifier(
        len(classes),
        backbone=learner.backbone.module if learner.backbone else None,
        few_shot_head=learner.head,
        array_shapes=tuple((path, array.shape) for path, array in arrays.items()),
    )
    return zoo.Model(module, variables, learner.preprocessing, tuple(classes))  # type: ignore[arg-type]
