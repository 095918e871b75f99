import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import jax2onnx
import numpy as np
import onnxruntime
import pytest

from kd_jax.errors import UserError
from kd_jax.models import convolution, cpu_kernels, layers
from kd_jax.models.deformable import DeformableConv


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def compute_reference_convolution(x, kernel, stride):
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        [(len(kernel) // 2,) * 2] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // kernel.shape[2],
    )


CONVOLUTION_CASES = {
    # The input shape, the kernel shape and the stride.
    "patches": ((2, 7, 8, 3), (3, 3, 3, 4), 1),
    "strided_patches": ((2, 7, 8, 3), (3, 3, 3, 4), 2),
    "strided_pointwise": ((2, 7, 8, 3), (1, 1, 3, 4), 2),
    "large_kernel": ((2, 7, 8, 3), (7, 7, 3, 4), 2),
    "large_stride": ((2, 7, 8, 3), (7, 7, 3, 4), 3),
    "four_phases": ((2, 7, 8, 65), (3, 3, 65, 2), 2),
    "paired_pixels": ((2, 7, 8, 4), (3, 3, 4, 2), 1),
    "paired_pixels_5x5": ((2, 7, 8, 4), (5, 5, 4, 2), 1),
    "standard": ((2, 7, 8, 25), (3, 3, 25, 25), 1),
    "single_channel": ((2, 7, 8, 1), (3, 3, 1, 64), 1),
    "winograd": ((8, 7, 14, 64), (3, 3, 64, 65), 1),
    "grouped": ((2, 7, 8, 4), (3, 3, 2, 6), 2),
    "depthwise_single_pixel": ((2, 1, 2, 3), (5, 5, 1, 3), 2),
    "depthwise_columns": ((2, 7, 8, 3), (5, 5, 1, 3), 2),
    "depthwise_looped": ((2, 7, 8, 3), (5, 5, 1, 3), 1),
    "depthwise_rows": ((2, 7, 12, 3), (3, 3, 1, 3), 1),
    "strided_depthwise_rows": ((2, 7, 12, 3), (3, 3, 1, 3), 2),
}


@pytest.mark.parametrize("case", CONVOLUTION_CASES)
def test_convolution_matches_lax(case, rng):
    input_shape, kernel_shape, stride = CONVOLUTION_CASES[case]
    convolve_under_test = (
        convolution.convolve_depthwise if kernel_shape[2] == 1 < input_shape[3] else convolution.convolve
    )
    x, kernel = rng.normal(size=input_shape), rng.normal(size=kernel_shape) / np.sqrt(np.prod(kernel_shape[:3]))

    def compute_outputs_and_gradients(convolve, x, kernel):
        outputs, apply_vjp = jax.vjp(lambda *args: convolve(*args, stride), x, kernel)
        # Without a gradient, and at an odd width, other formulations are chosen.
        return outputs, apply_vjp(outputs / len(x) ** 2), convolve(x[:, :, 1:], kernel, stride)

    actual, expected = jax.jit(
        lambda *args: [
            compute_outputs_and_gradients(convolve, *args)
            for convolve in (convolve_under_test, compute_reference_convolution)
        ]
    )(x, kernel)
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-3)


def test_adaptive_average_pool_uses_overlapping_windows():
    x = np.arange(5, dtype=np.float32).reshape(1, 5, 1, 1)
    np.testing.assert_allclose(jax.jit(lambda x: layers.adaptive_average_pool(x, (3, 4)))(x).ravel(), [0.5, 2, 3.5])


def test_patch_conv_rejects_input_smaller_than_patch():
    with pytest.raises(UserError, match="at least 4x4 positions, got 3x8"):
        layers.PatchConv(2, 4).init(jax.random.key(0), np.zeros((1, 3, 8, 1)))


def test_convolve_patches_supports_one_kernel_per_task(rng):
    x, kernels = rng.normal(size=(2, 1, 4, 4, 5)), rng.normal(size=(2, 3, 3, 5, 2))
    expected = [compute_reference_convolution(*task, 1) for task in zip(x, kernels)]
    np.testing.assert_allclose(jax.jit(jax.vmap(cpu_kernels.convolve_patches))(x, kernels), expected, atol=1e-4)


def test_max_pool_gradient_matches_flax(rng):
    x = rng.normal(size=(2, 5, 6, 3))
    actual, expected = (
        jax.jit(jax.grad(lambda x, pool=pool: (pool(x) ** 2).sum()))(x)
        for pool in (layers.max_pool, lambda x: nn.max_pool(x, (2, 2), (2, 2)))
    )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("row_offset", [0.0, 0.5])
def test_deformable_conv_interpolates_between_rows(row_offset, rng):
    x, kernel = rng.normal(size=(1, 5, 5, 2)).astype("float32"), rng.normal(size=(3, 3, 2, 3)).astype("float32")
    offsets = {"kernel": np.zeros((3, 3, 2, 18), "float32"), "bias": np.repeat([row_offset, 0.0], 9)}
    variables = {"params": {"offsets": offsets, "taps": {"kernel": kernel.reshape(18, 3)}}}
    standard_output = np.asarray(compute_reference_convolution(x, kernel, 1))
    expected = (1 - row_offset) * standard_output[:, :-1] + row_offset * standard_output[:, 1:]
    np.testing.assert_allclose(np.asarray(jax.jit(DeformableConv(3).apply)(variables, x))[:, :-1], expected, atol=1e-5)


@pytest.mark.parametrize("train", [True, False])
def test_batch_norm_matches_flax(train, rng):
    x, (scale, bias, mean, variance) = 3 + rng.normal(size=(6, 5, 5, 4)).astype("f"), 1 + rng.random((4, 4), "f")

    def compute_loss(layer_class, x, params):
        variables = {"params": params, "batch_stats": {"mean": mean, "var": variance}}
        y, statistics = layer_class(use_running_average=not train).apply(variables, x, mutable=["batch_stats"])
        return jnp.sin(y).mean(), (y, statistics)

    compute_gradients = jax.jit(jax.grad(compute_loss, (1, 2), has_aux=True), static_argnums=0)
    actual, expected = (
        compute_gradients(layer_class, x, {"scale": scale, "bias": bias})
        for layer_class in (layers.BatchNorm, nn.BatchNorm)
    )
    chex.assert_trees_all_close(actual, expected, atol=1e-5)


def test_overlapping_pools_convert_to_onnx(rng):
    def apply_pools(x):
        return layers.overlapping_max_pool(x), layers.overlapping_average_pool(x)

    x = rng.random((1, 5, 6, 2), np.float32)
    session = onnxruntime.InferenceSession(jax2onnx.to_onnx(apply_pools, [x.shape]).SerializeToString())
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), (3, 3), (1, 2))
    expected = [reduce(windows[:, ::2, ::2], (4, 5)) for reduce in (np.max, np.mean)]
    np.testing.assert_allclose(session.run(None, {session.get_inputs()[0].name: x}), expected, atol=1e-6)
