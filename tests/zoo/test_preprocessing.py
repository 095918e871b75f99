import jax
import numpy as np
import pytest

from kd_jax import data, zoo

apply_preprocessing = jax.jit(zoo.Preprocessing.__call__)


def test_preprocessing_normalizes_resized_grayscale_per_channel():
    preprocessing = zoo.Preprocessing(data.Geometry(8, 8, 3), (0.0, 0.5, 1.0), (0.5,))
    actual = apply_preprocessing(preprocessing, np.full((1, 4, 4, 1), 255, np.uint8))
    np.testing.assert_allclose(actual, np.broadcast_to([2.0, 1.0, 0.0], (1, 8, 8, 3)), atol=1e-5)


def test_preprocessing_keeps_luma_of_central_crop():
    images = np.random.default_rng(0).random((1, 4, 4, 3), np.float32)
    actual = apply_preprocessing(zoo.Preprocessing(data.Geometry(4, 4, 1), (0.0,), (1.0,), crop=0.5), images)
    np.testing.assert_allclose(actual, images[:, 1:3, 1:3] @ [[0.299], [0.587], [0.114]], atol=1e-6)


@pytest.mark.parametrize("input_shape", [(224, 224, 3), (160, 97, 3), (33, 250, 1)])
@pytest.mark.parametrize("crop", [0.875, 0.95, 1.0])
def test_from_center_crop_produces_exact_input_shape(input_shape, crop):
    assert zoo.Preprocessing.from_center_crop(input_shape, crop, [0.5], [0.5]).input_shape == input_shape
