"""A model: any Flax module with its weights, preprocessing and class names."""

import dataclasses
from typing import Any, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct, traverse_util
from jax import Array

from kd_jax import models, parallel
from kd_jax.errors import UserError
from kd_jax.models import Outputs, repvgg
from kd_jax.models.efficientnet import EfficientNet
from kd_jax.models.layers import format_pre_activation_name
from kd_jax.zoo.preprocessing import Preprocessing


@struct.dataclass
class Model:
    """A pytree whose leaves are the weights, so it passes through `jit` as an argument.

    Attributes:
        module: Takes normalized [B, H, W, C] images, and returns `Outputs` or an array.
        variables: The module's Flax collections, such as "params" and "batch_stats".
        preprocessing: Converts images to the module's input.
        classes: The name of each logit. Empty if the names are unknown, as for most pretrained backbones.
        multi_label: Whether each logit is an independent binary label.
    """

    module: nn.Module = struct.field(pytree_node=False)
    variables: dict[str, Any]
    preprocessing: Preprocessing
    classes: tuple[str, ...] = struct.field(pytree_node=False, default=())
    multi_label: bool = struct.field(pytree_node=False, default=False)

    def __call__(self, images: Array) -> Outputs:
        """Runs inference on [B, H, W, C] images of any size, uint8 or floats in [0, 1]."""
        return cast(Outputs, self.module.apply(self.variables, self.preprocessing(images), method=models.call_module))

    def train(self, images: Array, key: Array) -> tuple[Outputs, dict[str, Any]]:
        """Runs in training mode with the dropout `key`. Returns the outputs and the updated `batch_stats`."""
        x = self.preprocessing(images)
        outputs, updates = self.module.apply(
            self.variables, x, True, method=models.call_module, rngs={"dropout": key}, mutable=["batch_stats"]
        )
        return outputs, updates.get("batch_stats", {})

    def compute_pre_activations(self, images: Array) -> tuple[Outputs, tuple[Array, ...]]:
        """Runs inference, and also returns each feature map as it was before its block's last ReLU.

        ResNets, VGGs and ShuffleNets record those arrays. For a wide ResNet they are the outputs of the BatchNorm
        after each block. Any other block gives its feature map.
        """
        outputs, collections = self.module.apply(
            self.variables, self.preprocessing(images), method=models.call_module, mutable=["intermediates"]
        )
        # A wrapper's features are those of its backbone or projector, and never those of a merged model's branches.
        recorded_arrays = {
            path[-1]: arrays[0]
            for path, arrays in sorted(traverse_util.flatten_dict(collections).items())
            if path[1].startswith(("backbone", "block", "projector"))
        }
        return outputs, tuple(
            recorded_arrays.get(format_pre_activation_name(index), feature_map)
            for index, feature_map in enumerate(outputs.features)
        )

    def replace_variables(self, variables: dict[str, Any]) -> Model:
        """Returns a copy with other `variables`."""
        return dataclasses.replace(self, variables=variables)

    def drop_class_names(self) -> Model:
        """Returns a copy without `classes`. They are part of the `jit` cache key, so other names cause a retrace."""
        return dataclasses.replace(self, classes=())

    def probabilities(self, logits: Array) -> Array:
        """Returns the sigmoid of [B, num_classes] `logits` if the model is multi-label, and otherwise the softmax."""
        return jax.nn.sigmoid(logits) if self.multi_label else jax.nn.softmax(logits)

    def create_dummy_images(self) -> np.ndarray:
        """Returns a [1, H, W, C] batch of uint8 zeros at the decoded size, for tracing and timing."""
        return np.zeros((1, *self.preprocessing.geometry.shape), np.uint8)

    def infer_output_shapes(self) -> Outputs:
        """Returns the output shapes and dtypes for a batch of one image, without running the network."""
        return jax.eval_shape(Model.__call__, self, self.create_dummy_images())


def _initialize_variables(module: nn.Module, input_shape: tuple[int, ...], seed: Array | int) -> dict[str, Any]:
    return dict(module.init(jax.random.key(seed), jnp.zeros((1, *input_shape)), method=models.call_module))


_initialize_variables_jit = parallel.jit(_initialize_variables, fast_compile=True, static_argnums=(0, 1))


def create_abstract_model(module: nn.Module, preprocessing: Preprocessing) -> Model:
    """Returns a model whose variables are `ShapeDtypeStruct`s, to count FLOPs or to validate real weights."""
    return Model(
        module, jax.eval_shape(lambda: _initialize_variables(module, preprocessing.input_shape, 0)), preprocessing
    )


def create(
    module: nn.Module,
    preprocessing: Preprocessing,
    classes: tuple[str, ...] = (),
    *,
    multi_label: bool = False,
    seed: int = 0,
) -> Model:
    """Returns a model with randomly initialized weights, as NumPy arrays.

    Args:
        module: A network from `models.build`, or any Linen module that takes [B, H, W, C] images.
        preprocessing: Determines the input shape.
        classes: The name of each logit.
        multi_label: Whether each logit is an independent binary label.
        seed: The seed of the initialization.
    """
    variables = jax.device_get(_initialize_variables_jit(module, preprocessing.input_shape, seed))
    return Model(module, variables, preprocessing, tuple(classes), multi_label)


def set_precision(model: Model, precision: str) -> Model:
    """Returns `model` with another activation dtype. Its weights, logits and embedding stay in float32.

    Args:
        model: Nested networks are converted too. A user's module is left unchanged.
        precision: "float32", "bfloat16", or "auto", which is bfloat16 on an accelerator and float32 on a CPU.
    """
    module = models.configure_networks(model.module, dtype=models.resolve_precision(precision))
    return dataclasses.replace(model, module=module)


def convert_for_inference(model: Model) -> Model:
    """Returns a trained model as it is evaluated and saved: in float32, and with RepVGG's branches merged."""
    module = models.configure_networks(
        model.module, dtype="float32", remat=False, frozen_block_count=0, freeze_batch_norm=False
    )
    variables = model.variables
    if isinstance(module, repvgg.RepVgg) and not module.folded:
        module, variables = repvgg.merge_branches(module, variables)
    return dataclasses.replace(model, module=module, variables=variables)


def replace_head(model: Model, classes: tuple[str, ...], *, multi_label: bool = False, **settings: Any) -> Model:
    """Returns a built-in network with a head for `classes`, to fine-tune.

    The head is kept if the classes and `multi_label` are unchanged, and is otherwise initialized to zero.

    Args:
        model: The model whose other weights are kept.
        classes: The new class names. If empty, the head is removed.
        multi_label: Whether the new head is multi-label.
        **settings: Module fields to replace: `remat`, `frozen_block_count`, `freeze_batch_norm`, or `dtype`, which
            may be "auto".
    """
    if not getattr(model.module, "has_replaceable_head", hasattr(model.module, "outputs")):
        raise UserError(
            f"A {type(model.module).__name__} module has no single head to replace, so it cannot be fine-tuned. That "
            "applies to merged, probed and external models, and to modules without an `outputs` field. To merge "
            "teachers into a model that can be fine-tuned, set config.student.model to an architecture."
        )
    if "dtype" in settings:
        settings["dtype"] = models.resolve_precision(settings["dtype"])
    module = model.module.clone(outputs=len(classes), **settings)
    params = dict(model.variables["params"])
    if not classes:
        params.pop("head", None)
    elif (tuple(classes), multi_label) != (model.classes, model.multi_label):
        kernel_shape = (model.infer_output_shapes().embedding.shape[1], len(classes))
        params["head"] = {"kernel": np.zeros(kernel_shape, np.float32), "bias": np.zeros(len(classes), np.float32)}
    return Model(module, {**model.variables, "params": params}, model.preprocessing, tuple(classes), multi_label)


def remove_hidden_layer(model: Model) -> Model:
    """Returns a MobileNetV3 or V4 without its head and without the layer between the pooling and the head.

    The embedding becomes the pooled last feature map. A model without such a layer is returned unchanged.
    """
    if not (isinstance(model.module, EfficientNet) and model.module.hidden_width):
        return model
    variables = {
        collection: {
            layer_name: arrays
            for layer_name, arrays in layers.items()
            if layer_name not in ("hidden", "hidden_norm", "head")
        }
        for collection, layers in model.variables.items()
    }
    return Model(model.module.clone(outputs=0, hidden_width=0, hidden_norm=False), variables, model.preprocessing)
