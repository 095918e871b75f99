"""A shared backbone with one branch per teacher, and the merging of their logits."""

from collections.abc import Sequence
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from kd_jax.models.base import Network, Outputs

# For each teacher, the index of each output label in its logits, or -1 if it lacks that label.
type LabelIndices = tuple[tuple[int, ...], ...]


def merge_logits(logits: Sequence[Array], label_indices: LabelIndices, multi_label: bool) -> Array:
    """Merges the teachers' logits into [B, num_labels]. A label that several teachers have gets their mean.

    Args:
        logits: Each teacher's [B, num_classes] logits.
        label_indices: [num_teachers, num_labels] indices into those logits, or -1.
        multi_label: If false, each teacher's logits are first centred on zero, since softmax is shift-invariant.
    """
    has_label = np.array(label_indices) >= 0
    teacher_weights = (has_label / has_label.sum(0)).astype(np.float32)
    centred_logits = (
        logits
        if multi_label
        else [teacher_logits - teacher_logits.mean(-1, keepdims=True) for teacher_logits in logits]
    )
    return jnp.stack(
        [
            teacher_logits[:, np.maximum(indices, 0)] * label_weights
            for teacher_logits, indices, label_weights in zip(centred_logits, label_indices, teacher_weights)
        ]
    ).sum(0)


class FeatureAdapter(nn.Module):
    """Adapts a feature map to one teacher: a per-channel gate, then a 1x1 convolution to `width` channels.

    The paper has only the gate, which cannot permute channels into the order of an independently trained teacher.
    """

    width: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        hidden_features = nn.relu(nn.Dense(max(x.shape[-1] // 4, 4))(x.mean((1, 2))))
        gate = nn.sigmoid(nn.Dense(x.shape[-1])(hidden_features))[:, None, None]
        return nn.Dense(self.width)(2 * gate * x)


class Branched(Network):
    """A multi-branch network: shared blocks, then a `FeatureAdapter` and the remaining blocks of each teacher.

    Attributes:
        trunk: The shared backbone.
        tails: One network per teacher, of which the blocks from `points[m]` and the head are used.
        points: For each branch, the number of backbone blocks before it.
        widths: For each branch, the output channels of its adapter.
        columns: The `label_indices` of `merge_logits`.
        multi_label: Whether the branches' logits are independent binary labels.
    """

    has_replaceable_head: ClassVar[bool] = False
    trunk: Network | None = None
    tails: tuple[Network, ...] = ()
    points: tuple[int, ...] = ()
    widths: tuple[int, ...] = ()
    columns: LabelIndices = ()
    multi_label: bool = True

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Outputs:  # type: ignore[override]
        features = self.trunk(x, train, stop=max(self.points)).features  # type: ignore[misc]
        branch_outputs = [
            branch(FeatureAdapter(width, name=f"filter{index}")(features[branch_point - 1]), train, start=branch_point)
            for index, (branch, branch_point, width) in enumerate(zip(self.tails, self.points, self.widths))
        ]
        logits = merge_logits([outputs.logits for outputs in branch_outputs], self.columns, self.multi_label)
        return Outputs(logits, jnp.concatenate([outputs.embedding for outputs in branch_outputs], -1), features)
