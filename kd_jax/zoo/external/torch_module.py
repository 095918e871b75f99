"""A PyTorch module as an external model."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kd_jax.errors import import_extra
from kd_jax.fingerprint import compute_fingerprint
from kd_jax.zoo.external.host_runtime import HostRuntime
from kd_jax.zoo.external.network import split_outputs

# (module, batch of images) -> an argument of `split_outputs`, with tensors.
type TorchForward = Callable[[Any, Any], Any]


def call_with_embedding(module: Any, x: Any) -> tuple[Any, Any]:
    """Returns the logits of `module(x)` and its embedding, which is by default the last linear layer's input.

    The embedding is None if that layer's output does not have the shape of the logits.
    """
    torch = import_extra("torch", "torch")
    linear_calls: list[tuple[Any, Any]] = []

    def record_call(layer: Any, inputs: tuple, layer_output: Any) -> None:
        linear_calls[:] = [(inputs[0], layer_output.shape)]

    linear_layers = [layer for layer in module.modules() if isinstance(layer, torch.nn.Linear)]
    hooks = [layer.register_forward_hook(record_call) for layer in linear_layers]
    try:
        logits, embedding = split_outputs(module(x))
    finally:
        for hook in hooks:
            hook.remove()
    if embedding is None and linear_calls and linear_calls[0][1] == logits.shape:
        embedding = linear_calls[0][0]
    return logits, embedding


def create_torch_runtime(
    model_name: str,
    module: Any,
    forward_fn: TorchForward,
    input_shape: tuple[int, ...],
    *,
    settings: Any = None,
    layout: str = "NCHW",
    multi_label: bool = False,
) -> HostRuntime:
    """Returns a runtime for a `torch.nn.Module`, which is set to evaluation mode and stays on its device.

    Args:
        model_name: Identifies the model in messages.
        module: The `torch.nn.Module` to run.
        forward_fn: Maps `(module, images)` to an argument of `split_outputs`.
        input_shape: The (H, W, C) shape on which the module is checked.
        settings: The configuration that affects the outputs, which is hashed into the stage cache's keys.
        layout: The input layout: "NCHW" or "NHWC".
        multi_label: Whether probabilities come from a sigmoid instead of a softmax.
    """
    torch = import_extra("torch", "torch")
    tensors = {
        tensor_name: tensor for tensor_name, tensor in module.eval().state_dict().items() if torch.is_tensor(tensor)
    }
    reference_tensor = next((tensor for tensor in tensors.values() if tensor.is_floating_point()), torch.zeros(()))

    def run_module(x: np.ndarray) -> tuple[np.ndarray | None, ...]:
        with torch.no_grad():
            outputs = split_outputs(forward_fn(module, torch.from_numpy(x).to(reference_tensor)))
        return tuple(None if tensor is None else tensor.float().numpy(force=True) for tensor in outputs)

    def count_module_flops(batch_shape: tuple[int, ...]) -> int:
        with import_extra("torch.utils.flop_counter", "torch").FlopCounterMode(display=False) as counter:
            run_module(np.zeros(batch_shape, np.float32))
        return counter.get_total_flops()

    weight_hashes = {
        tensor_name: compute_fingerprint(tensor.float().numpy(force=True)) for tensor_name, tensor in tensors.items()
    }
    return HostRuntime(
        model_name,
        run_module,
        input_shape,
        layout=layout,
        content_hash=compute_fingerprint(forward_fn, type(module), repr(module), weight_hashes, settings),
        multi_label=multi_label,
        byte_count=sum(tensor.nbytes for tensor in tensors.values()),
        flop_counter=count_module_flops,
    )
