"""The reproducible images and weights for which the importers' tests have reference outputs from PyTorch."""

import math

import numpy as np


def sample_reference_inputs(array_shapes, image_size=(32, 32)):
    """Returns two uint8 images of `image_size`, and a float32 state dict with `array_shapes`, sampled in order."""
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (2, *image_size, 3), np.uint8)

    def sample_array(array_name, shape):
        if len(shape) > 1:
            return rng.normal(size=shape) * math.sqrt(2 / math.prod(shape[1:]))
        if array_name.endswith("running_var"):
            return rng.uniform(0.5, 1.5, shape)
        return rng.uniform(0.5, 1.0, shape) if array_name.endswith("weight") else 0.1 * rng.normal(size=shape)

    return images, {
        array_name: sample_array(array_name, shape).astype(np.float32) for array_name, shape in array_shapes.items()
    }
