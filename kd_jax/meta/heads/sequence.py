"""Black-box methods, which process the support set as a sequence and each query as its next element."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from kd_jax.losses import unit
from kd_jax.meta.head import Head


class SequenceHead(Head):
    """The base of heads that take the one-hot labels as network inputs.

    Attributes:
        ways: The size of the label input, and therefore the maximum number of classes in a task.
    """

    ways: int = 5

    def _pad_targets(self, targets: Array) -> Array:
        self.validate_class_count(targets, self.ways)
        return jnp.pad(targets, ((0, 0), (0, self.ways - targets.shape[1])))

    def loss(self, support: Array, targets: Array, queries: Array, query_targets: Array) -> Array:
        """Returns the query loss after a random permutation of the support set."""
        # Support example i has class i % ways. Shuffle, or the model predicts from the index and ignores `targets`.
        permutation = jnp.argsort(jax.random.uniform(self.make_rng("sample"), (len(support),)))
        return super().loss(support[permutation], targets[permutation], queries, query_targets)


class _LstmCell(nn.Module):
    """An LSTM cell whose input is an (embedding, label) pair."""

    width: int

    def initialize_state(self) -> Any:
        return (jnp.zeros(self.width),) * 2

    @nn.compact
    def __call__(self, state: Any, inputs: tuple[Array, Array]) -> tuple[Any, Array]:
        return nn.OptimizedLSTMCell(self.width)(state, jnp.concatenate(inputs, -1))


class _MemoryCell(nn.Module):
    """An LSTM cell with a memory, read by cosine similarity and written at the last-read or least-used slots."""

    width: int
    clears_slot: bool
    slot_count: int = 128
    slot_size: int = 40
    head_count: int = 4

    def initialize_state(self) -> Any:
        carry = (jnp.zeros(self.width),) * 2
        memory, usage = jnp.zeros((self.slot_count, self.slot_size)), jnp.zeros(self.slot_count)
        read_weights = jnp.zeros((self.head_count, self.slot_count))
        return carry, memory, read_weights, usage, jnp.zeros((self.head_count, self.slot_size))

    @nn.compact
    def __call__(self, state: Any, inputs: tuple[Array, Array]) -> tuple[Any, Array]:
        (carry, memory, read_weights, usage, readouts), (embedding, label) = state, inputs
        carry, hidden_state = nn.OptimizedLSTMCell(self.width)(
            carry, jnp.concatenate([embedding, label, readouts.ravel()])
        )

        def project_per_head(x: Array) -> Array:
            projection = nn.Dense(self.head_count * self.slot_size)
            return nn.tanh(projection(jnp.concatenate([hidden_state, x]))).reshape(self.head_count, -1)

        # An example is written at the next step, with its label, possibly to the slots that its key read.
        write_vectors = project_per_head(label)
        write_gate = nn.sigmoid(self.param("gate", nn.initializers.constant(-2.0), (self.head_count, 1)))
        least_used_slots = nn.one_hot(jax.lax.top_k(-usage, self.head_count)[1], self.slot_count)
        write_weights = write_gate * read_weights + (1 - write_gate) * least_used_slots
        if self.clears_slot:
            memory = memory * (1 - least_used_slots[0, :, None])
        memory = memory + write_weights.T @ write_vectors
        read_weights = nn.softmax(10 * unit(project_per_head(embedding)) @ unit(memory).T)
        usage = 0.95 * usage + read_weights.sum(0) + write_weights.sum(0)
        readouts = read_weights @ memory
        return (carry, memory, read_weights, usage, readouts), jnp.concatenate([hidden_state, readouts.ravel()])


class Lstm(SequenceHead):
    """An LSTM whose input is each embedding with the previous example's label. Hochreiter et al., 2001.

    Attributes:
        width: The hidden size of the LSTM.
    """

    width: int = 128

    def _create_cell(self) -> nn.Module:
        return _LstmCell(self.width)

    def setup(self) -> None:
        self.cell, self.head = self._create_cell(), nn.Dense(self.ways)

    def adapt(self, support: Array, targets: Array) -> Any:
        labels = jnp.concatenate([jnp.zeros((1, self.ways)), 3 * self._pad_targets(targets)])
        scan_cell = nn.scan(
            lambda cell, state, x: cell(state, x), variable_broadcast="params", split_rngs={"params": False}
        )
        state, _ = scan_cell(self.cell, self.cell.initialize_state(), (jax.nn.standardize(support), labels[:-1]))
        return state, labels[-1], targets

    def predict(self, context: Any, queries: Array) -> Array:
        state, last_label, targets = context
        map_cell = nn.vmap(
            lambda cell, x: cell(state, (x, last_label))[1],
            variable_axes={"params": None},
            split_rngs={"params": False},
        )
        return self.head(map_cell(self.cell, jax.nn.standardize(queries)))[:, : targets.shape[1]]


class Mann(Lstm):
    """Memory-augmented neural network: `Lstm` with an external memory. Santoro et al., 2016.

    Attributes:
        clears_slot: Whether the least-used memory slot is set to zero before each write, as in the paper.
    """

    clears_slot: bool = True

    def _create_cell(self) -> nn.Module:
        return _MemoryCell(self.width, self.clears_slot)


class Snail(SequenceHead):
    """SNAIL: causal attention alternating with gated, dilated causal convolutions. Mishra et al., 2018.

    Attributes:
        width: The number of channels that each layer appends.
        dilations: The number of convolutions per block, with dilations 1, 2, 4 and so on.
    """

    width: int = 32
    dilations: int = 3

    @nn.compact
    def predict(self, context: Any, queries: Array) -> Array:
        support, targets = context
        support_tokens = jnp.concatenate([jax.nn.standardize(support), 3 * self._pad_targets(targets)], -1)
        query_tokens = jnp.pad(jax.nn.standardize(queries), ((0, 0), (0, self.ways)))
        # All queries share the position after the support set and are masked from each other, so one pass over the
        # support set is sufficient for all queries.
        x, support_size = jnp.concatenate([support_tokens, query_tokens]), len(support)
        positions = jnp.minimum(jnp.arange(len(x)), support_size)
        mask = (positions[:, None] > positions) | (jnp.eye(len(x), dtype=bool) & (positions < support_size))

        def apply_attention(x: Array, index: int) -> Array:
            # Attention queries equal the keys at initialization, so the initial scores are similarities.
            key = nn.Dense(2 * self.width, name=f"key{index}")(x)
            query = key + nn.Dense(2 * self.width, kernel_init=nn.initializers.zeros, name=f"query{index}")(x)
            attention_weights = nn.softmax(jnp.where(mask, query @ key.T / (2 * self.width) ** 0.5, -1e9))
            return jnp.concatenate([x, attention_weights @ nn.Dense(self.width, name=f"value{index}")(x)], -1)

        def apply_convolutions(x: Array, index: int) -> Array:
            for level in range(self.dilations):
                previous_inputs = jnp.where((positions >= 2**level)[:, None], x[positions - 2**level], 0)
                gate_inputs = nn.Dense(2 * self.width, name=f"conv{index}_{level}")(
                    jnp.concatenate([previous_inputs, x], -1)
                )
                x = jnp.concatenate(
                    [x, nn.tanh(gate_inputs[:, : self.width]) * nn.sigmoid(gate_inputs[:, self.width :])], -1
                )
            return x

        for index in range(2):
            x = apply_convolutions(apply_attention(x, index), index)
        x = apply_attention(x, 2)
        return nn.Dense(self.ways, name="head")(x[support_size:])[:, : targets.shape[1]]
