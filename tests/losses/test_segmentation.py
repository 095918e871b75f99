import jax
import numpy as np
import pytest

from kd_jax import losses
from kd_jax.constants import IGNORE_INDEX

FEATURE_MAPS = np.array([[1.0, 0], [3, 0], [0, 2], [9, 9]]).reshape(1, 2, 2, 2)
MASKS = np.array([[[1, 1], [0, IGNORE_INDEX]]])


def test_prototypes_exclude_ignored_pixels():
    np.testing.assert_allclose(losses.compute_mask_prototypes(FEATURE_MAPS, MASKS), [[0, 2], [2, 0]], atol=1e-4)


@pytest.mark.parametrize("mask_value", [0, 1, IGNORE_INDEX])
def test_losses_are_finite_for_constant_masks(mask_value):
    def compute_loss(feature_maps):
        masks = np.full_like(MASKS, mask_value)
        logits = losses.compute_cosine_logits(feature_maps, losses.compute_mask_prototypes(feature_maps, masks))
        return losses.mask_cross_entropy(logits, masks) + losses.alignment_loss(
            feature_maps, masks, feature_maps, logits
        )

    assert all(np.isfinite(array).all() for array in jax.jit(jax.value_and_grad(compute_loss))(FEATURE_MAPS))


def test_imprint_interpolates_normalized_vectors():
    np.testing.assert_allclose(
        losses.imprint(np.array([2.0, 0]), np.array([0, 5.0]), rate=3 / 7), [0.8, 0.6], rtol=1e-6
    )


def test_alignment_loss_is_low_only_for_correct_query_prediction():
    correct_logits, compute_loss = np.eye(2)[np.array([[[1, 1], [0, 1]]])], jax.jit(losses.alignment_loss)
    assert compute_loss(FEATURE_MAPS, MASKS, FEATURE_MAPS, correct_logits) < 0.01
    assert compute_loss(FEATURE_MAPS, MASKS, FEATURE_MAPS, 1 - correct_logits) > 1


def test_soft_iou_loss_excludes_ignored_pixels():
    logits = np.float32([[[[0, 0], [0, 50], [0, 50], [0, 50]]]])
    assert losses.soft_iou_loss(logits, np.uint8([[[1, 1, 0, IGNORE_INDEX]]])) == pytest.approx(1 - (1.5 + 1) / (3 + 1))
