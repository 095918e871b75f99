"""Few-shot episodes, sampled on the device."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from kd_jax import parallel
from kd_jax.data.batches import BatchSource
from kd_jax.data.dataset import Dataset, group_indices_by_class
from kd_jax.errors import UserError


class Episode(NamedTuple):
    """Inputs and targets, each of shape [tasks, examples, ...]. Classification targets are one-hot."""

    support: Any
    support_targets: Array
    queries: Any
    query_targets: Array


@dataclasses.dataclass(frozen=True)
class EpisodeShape:
    """The number of classes in an episode, and of support and query examples per class."""

    ways: int = 5
    shots: int = 1
    queries: int = 15

    def __post_init__(self) -> None:
        for field_name, field_value in dataclasses.asdict(self).items():
            if field_value < 1:
                raise UserError(f"An episode's {field_name} must be at least 1, got {field_value}.")


@struct.dataclass
class ClassIndex:
    """The examples of each class.

    Attributes:
        indices: [classes, max count] example indices. Entries beyond a class's count are padding.
        example_counts: [classes] example counts.
    """

    indices: np.ndarray
    example_counts: np.ndarray

    @classmethod
    def create(
        cls,
        indices_by_class: Sequence[np.ndarray],
        class_names: Sequence[str],
        shape: EpisodeShape,
        description: str = "data",
    ) -> ClassIndex:
        """Creates the index, and checks that there are enough classes and examples for episodes of `shape`.

        Args:
            indices_by_class: The example indices of each class.
            class_names: The class names, for errors.
            shape: The episodes that will be sampled.
            description: The name of the data, for errors.
        """
        if len(indices_by_class) < shape.ways:
            raise UserError(
                f"The {description} has {len(indices_by_class)} classes, too few for {shape.ways}-way episodes."
            )
        for class_name, indices in zip(class_names, indices_by_class):
            if len(indices) < shape.shots + shape.queries:
                raise UserError(
                    f"The class {class_name!r} of the {description} has too few images, {len(indices)}, "
                    f"for shots={shape.shots} and queries={shape.queries}."
                )
        example_counts = np.array(list(map(len, indices_by_class)), np.int32)
        return cls(
            np.stack([np.resize(indices, example_counts.max()) for indices in indices_by_class]).astype(np.int32),
            example_counts,
        )

    @classmethod
    def from_dataset(cls, dataset: Dataset, shape: EpisodeShape, description: str = "data") -> ClassIndex:
        """Creates the index of a dataset's classes, as `create` does.

        Args:
            dataset: A single-label dataset.
            shape: The episodes that will be sampled.
            description: The name of the data, for errors.
        """
        indices_by_class = group_indices_by_class(dataset.labels, len(dataset.classes))
        return cls.create(indices_by_class, dataset.classes, shape, description)

    def sample(self, key: Array, task_count: int, shape: EpisodeShape) -> tuple[Array, Array]:
        """Samples the classes and examples of episodes.

        Args:
            key: A PRNG key.
            task_count: The number of episodes.
            shape: The ways, shots and queries of each episode.

        Returns:
            [tasks, ways] distinct classes, and [tasks, ways, shots + queries] distinct example indices of each.
        """
        (class_count, max_example_count), (class_key, example_key) = self.indices.shape, jax.random.split(key)
        classes = jax.lax.top_k(jax.random.uniform(class_key, (task_count, class_count)), shape.ways)[1]
        priorities = jax.random.uniform(example_key, (task_count, shape.ways, max_example_count))
        is_valid = jnp.arange(max_example_count) < jnp.asarray(self.example_counts)[classes][..., None]
        positions = jax.lax.top_k(jnp.where(is_valid, priorities, -1), shape.shots + shape.queries)[1]
        return classes, jnp.asarray(self.indices)[classes[..., None], positions]


def assemble_class_episode(examples: Any, shape: EpisodeShape) -> Episode:
    """Splits [tasks, ways, shots + queries, ...] examples into two sets, in which example i has class i % ways."""

    def slice_examples(start: int, stop: int) -> tuple[Any, Array]:
        inputs = jax.tree.map(lambda x: x[:, :, start:stop].swapaxes(1, 2).reshape(len(x), -1, *x.shape[3:]), examples)
        return inputs, jnp.tile(jnp.eye(shape.ways), (len(jax.tree.leaves(examples)[0]), stop - start, 1))

    return Episode(*slice_examples(0, shape.shots), *slice_examples(shape.shots, shape.shots + shape.queries))


@struct.dataclass
class ClassEpisodes:
    """A source of classification episodes.

    Attributes:
        class_index: The examples of each class.
        examples: A pytree of [N, ...] images or features. None inside a step that receives its examples as a batch.
    """

    class_index: ClassIndex
    examples: Any

    @classmethod
    def from_dataset(cls, dataset: Dataset, shape: EpisodeShape, dataset_description: str = "data") -> ClassEpisodes:
        """Returns the episodes of `dataset`, which must suffice for `shape`. Errors use `dataset_description`."""
        return cls(ClassIndex.from_dataset(dataset, shape, dataset_description), dataset.images)

    @property
    def inputs(self) -> Any:
        """The images or features that a learner reads."""
        return self.examples

    def replace_inputs(self, inputs: Any, indices: np.ndarray | None = None) -> Self:
        """Returns a copy with other `inputs`, which belong to the examples at `indices`, or to all if that is None."""
        return dataclasses.replace(self, examples=inputs)

    def assemble_episodes(self, classes: Array, examples: Any, shape: EpisodeShape) -> Episode:
        """Builds episodes from [tasks, ways] `classes` and their [tasks, ways, shots + queries, ...] `examples`."""
        return assemble_class_episode(examples, shape)

    def sample(self, key: Array, task_count: int, shape: EpisodeShape) -> Episode:
        """Samples episodes on the device.

        Args:
            key: A PRNG key.
            task_count: The number of episodes.
            shape: The ways, shots and queries of each episode.

        Returns:
            [tasks, ways * shots, ...] support and [tasks, ways * queries, ...] query examples, with one-hot targets.
        """
        classes, indices = self.class_index.sample(key, task_count, shape)
        return self.assemble_episodes(classes, jax.tree.map(lambda x: jnp.asarray(x)[indices], self.examples), shape)


@struct.dataclass
class Sinusoids:
    """Regression tasks y = A sin(x - p), with A in [0.1, 5], p in [0, π] and x in [-5, 5]. Finn et al., 2017."""

    def sample(self, key: Array, task_count: int, shape: EpisodeShape) -> Episode:
        """Samples regression episodes.

        Args:
            key: A PRNG key.
            task_count: The number of episodes.
            shape: The shots and queries of each episode. `ways` is unused.

        Returns:
            [tasks, shots, 1] support and [tasks, queries, 1] query inputs, with targets of the same shapes.
        """
        uniform_samples = jax.random.uniform(key, (task_count, 2 + shape.shots + shape.queries, 1))
        x = 10 * uniform_samples[:, 2:] - 5
        y = (0.1 + 4.9 * uniform_samples[:, :1]) * jnp.sin(x - jnp.pi * uniform_samples[:, 1:2])
        return Episode(x[:, : shape.shots], y[:, : shape.shots], x[:, shape.shots :], y[:, shape.shots :])


@functools.partial(parallel.jit, static_argnums=(3, 4))
def _sample_steps(
    class_index: ClassIndex, seed: Array, steps: Array, task_count: int, shape: EpisodeShape
) -> tuple[Array, Array]:
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), steps)
    return jax.vmap(lambda key: class_index.sample(key, task_count, shape))(keys)


def sample_episode_indices(
    class_index: ClassIndex, task_count: int, shape: EpisodeShape, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Runs `ClassIndex.sample` for a seed, and returns NumPy arrays.

    Args:
        class_index: The example indices of each class.
        task_count: The number of episodes.
        shape: The ways, shots and queries of each episode.
        seed: The random seed.

    Returns:
        [tasks, ways] distinct classes, and [tasks, ways, shots + queries] distinct example indices of each.
    """
    samples = _sample_steps(class_index, np.uint32(seed), np.zeros(1, np.uint32), task_count, shape)
    classes, indices = jax.device_get(samples)
    return classes[0], indices[0]


@dataclasses.dataclass(frozen=True, eq=False)
class _EpisodeSampler:
    """The arguments that determine the episodes of every step. It is hashed by identity."""

    class_index: ClassIndex
    task_count: int
    shape: EpisodeShape
    seed: int


@functools.lru_cache(64)  # The classes and the examples are two batch sources, which request the same steps.
def _sample_step_range(sampler: _EpisodeSampler, start_step: int, step_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the results of `ClassIndex.sample` for `step_count` steps from `start_step`, stacked along axis 0."""
    seed, steps = np.uint32(sampler.seed), np.arange(start_step, start_step + step_count, dtype=np.uint32)
    return jax.device_get(_sample_steps(sampler.class_index, seed, steps, sampler.task_count, sampler.shape))


@dataclasses.dataclass(frozen=True, eq=False)
class _EpisodeColumns:
    """A `BatchSource` with one batch row per class of each task, indexed by class or by example."""

    sampler: _EpisodeSampler
    columns: Any
    is_indexed_by_class: bool

    def get_indices(self, start_step: int, step_count: int) -> np.ndarray:
        classes, example_indices = _sample_step_range(self.sampler, start_step, step_count)
        indices = classes if self.is_indexed_by_class else example_indices
        return indices.reshape(step_count, -1, *indices.shape[3:])


def create_episode_batches(
    class_index: ClassIndex, examples: Any, task_count: int, shape: EpisodeShape, seed: int
) -> tuple[BatchSource, BatchSource]:
    """Creates the `batches` of `fit` for episodes whose `examples` are too large to be constants of the step.

    Args:
        class_index: The example indices of each class.
        examples: A pytree of [N, ...] images or features.
        task_count: The number of episodes per step.
        shape: The ways, shots and queries of each episode.
        seed: The random seed.

    Returns:
        Two batch sources. A step's batch is ([tasks * ways] classes, a pytree of [tasks * ways, shots + queries, ...]
        examples).
    """
    parallel.validate_device_divisibility(task_count * shape.ways, "train.batch_size * ways")
    classes = np.arange(len(class_index.example_counts), dtype=np.int32)
    sampler = _EpisodeSampler(class_index, task_count, shape, seed)
    return (
        _EpisodeColumns(sampler, classes, is_indexed_by_class=True),
        _EpisodeColumns(sampler, examples, is_indexed_by_class=False),
    )
