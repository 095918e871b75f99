"""Evaluating a learner on episodes. Episodes that share an image reuse its features."""

import dataclasses
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from kd_jax import data, metrics, zoo
from kd_jax.data import ClassEpisodes, Episode, EpisodeShape
from kd_jax.data.lazy_array import fits_in_memory
from kd_jax.meta.learner import Learner

# The maximum feature bytes per chunk, for a source whose features do not fit in memory, and per compiled call.
_MAX_CHUNK_BYTES, _MAX_BATCH_BYTES = 2**26, 2**21
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 4, 100


def embed(learner: Learner, images: data.ArrayOrLazy) -> Any:
    """Returns `learner.embed` of [N, H, W, C] images, computed in batches, as [N, ...] NumPy arrays."""
    input_shape = learner.preprocessing.input_shape  # type: ignore[union-attr]
    return zoo.map_batches(Learner.embed, learner, images, zoo.choose_inference_batch_size(input_shape))


class EpisodePredictions(NamedTuple):
    """A learner's predictions for E episodes, each with S support examples and Q queries.

    Attributes:
        classes: [E, ways] class indices.
        indices: [E, ways, shots + queries] indices of the examples in the source.
        predictions: [E, Q, ways] logits, or [E, Q, h, w, 2] for segmentation.
        support_targets: [E, S, ways] one-hot labels, or [E, S, H, W] masks.
        query_targets: [E, Q, ways] one-hot labels, or [E, Q, H, W] masks.
    """

    classes: np.ndarray
    indices: np.ndarray
    predictions: np.ndarray
    support_targets: np.ndarray
    query_targets: np.ndarray


@dataclasses.dataclass(frozen=True)
class _EpisodePredictor:
    """A batch function that compares equal for equal shapes, so that `zoo.map_batches` compiles it once."""

    shape: EpisodeShape

    def __call__(
        self, constants: tuple[Learner, ClassEpisodes], batch: tuple[Array, Array]
    ) -> tuple[Array, Array, Array]:
        (learner, source), (classes, indices) = constants, batch
        episodes = source.assemble_episodes(classes, jax.tree.map(lambda x: x[indices], source.examples), self.shape)
        return learner.predict_episodes(episodes), episodes.support_targets, episodes.query_targets


def _count_feature_bytes(learner: Learner, inputs: Any) -> int:
    """Returns the size in bytes of the features of one example of `inputs`."""
    example = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype), inputs)
    return sum(
        array.size * array.dtype.itemsize for array in jax.tree.leaves(jax.eval_shape(Learner.embed, learner, example))
    )


def iterate_episode_predictions(
    learner: Learner, source: ClassEpisodes, shape: EpisodeShape, episode_count: int, seed: int = 0
) -> Iterator[EpisodePredictions]:
    """Yields the result of `solve_all` for the same arguments, in chunks of bounded size.

    Args:
        learner: If it has no preprocessing, `source` must hold features instead of images.
        source: The classes and examples to sample from.
        shape: The ways, shots and queries of each episode.
        episode_count: The total number of episodes.
        seed: Seeds the sampling.
    """
    all_classes, all_indices = data.sample_episode_indices(source.class_index, episode_count, shape, seed)
    feature_bytes, examples_per_episode = _count_feature_bytes(learner, source.inputs), all_indices[0].size
    episode_bytes = feature_bytes * examples_per_episode
    is_single_chunk = fits_in_memory(len(np.unique(all_indices)) * feature_bytes)
    chunk_size = episode_count if is_single_chunk else max(1, _MAX_CHUNK_BYTES // episode_bytes)
    batch_size = int(np.clip(_MAX_BATCH_BYTES // episode_bytes, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE))
    for start_index in range(0, episode_count, chunk_size):
        classes, indices = (
            all_classes[start_index : start_index + chunk_size],
            all_indices[start_index : start_index + chunk_size],
        )
        unique_indices, inverse_indices = np.unique(indices, return_inverse=True)
        if not is_single_chunk:  # Pad every chunk to one length, to avoid recompilation.
            unique_indices = np.resize(unique_indices, chunk_size * examples_per_episode)
        if learner.preprocessing:
            features = embed(learner, data.take_rows(source.inputs, unique_indices))
        else:
            features = jax.tree.map(operator.itemgetter(unique_indices), source.inputs)
        constants = learner.drop_feature_extractor(), source.replace_inputs(features, unique_indices)
        episodes = classes, inverse_indices.reshape(indices.shape)
        outputs = zoo.map_batches(_EpisodePredictor(shape), constants, episodes, batch_size)
        yield EpisodePredictions(classes, indices, *outputs)


def solve_all(
    learner: Learner, source: ClassEpisodes, shape: EpisodeShape, count: int, seed: int = 0
) -> EpisodePredictions:
    """Samples episodes and predicts their queries.

    Args:
        learner: If it has no preprocessing, `source` must hold features instead of images.
        source: The classes and examples to sample from.
        shape: The ways, shots and queries of each episode.
        count: The number of episodes.
        seed: Seeds the sampling.

    Returns:
        The predictions and targets of all `episode_count` episodes.
    """
    chunks = iterate_episode_predictions(learner, source, shape, count, seed)
    return EpisodePredictions(*map(np.concatenate, zip(*chunks)))


def compute_episode_accuracies(episodes: EpisodePredictions) -> np.ndarray:
    """Returns the [E] query accuracies of classification episodes."""
    return (episodes.predictions.argmax(-1) == episodes.query_targets.argmax(-1)).mean(1)


def summarize_episode_accuracy(episodes: EpisodePredictions, is_duplicate: np.ndarray) -> dict[str, float]:
    """Computes the mean accuracy of classification episodes, with its 95% interval.

    Args:
        episodes: The result of `solve_all`.
        is_duplicate: [N] booleans that mark the source's examples that duplicate a training image.

    Returns:
        `metrics.summarize_mean` of "accuracy", and the interval's half-width as "ci95". If some queries, but not all,
        are duplicates, "deduplicated_accuracy" is the accuracy on the remaining queries.
    """
    summary = metrics.summarize_mean("accuracy", compute_episode_accuracies(episodes))
    summary["ci95"] = summary["accuracy_high"] - summary["accuracy"]
    is_correct = episodes.predictions.argmax(-1) == episodes.query_targets.argmax(-1)
    # In this order the support examples precede the queries, and example i has class i % ways.
    example_indices = episodes.indices.swapaxes(1, 2).reshape(len(is_correct), -1)
    is_duplicate_query = is_duplicate[example_indices[:, -is_correct.shape[1] :]]
    if metrics.should_deduplicate(is_duplicate_query):
        has_unique_query = ~is_duplicate_query.all(1)
        accuracies = is_correct[has_unique_query].mean(1, where=~is_duplicate_query[has_unique_query])
        summary |= metrics.summarize_mean(f"{metrics.DEDUPLICATED_PREFIX}accuracy", accuracies)
    return summary


def _sample_episode_predictions(learner: Learner, episodes: Episode) -> Array:
    def sample_episode(episode: Episode) -> Array:
        return learner.sample_predictions(learner.adapt(episode.support, episode.support_targets), episode.queries)

    return jax.vmap(sample_episode)(episodes)


def fit_sinusoids(learner: Learner, shape: EpisodeShape, task_count: int, seed: int = 0) -> tuple[Episode, np.ndarray]:
    """Samples sinusoid regression tasks and predicts their queries.

    Args:
        learner: A learner whose head has `regression` set.
        shape: The numbers of support points (`shots`) and query points (`queries`).
        task_count: The number of tasks.
        seed: Seeds the sampling.

    Returns:
        The episodes, and [task_count, samples, Q, 1] predictions. `samples` is 1 for a deterministic head.
    """
    episodes = jax.device_get(data.Sinusoids().sample(jax.random.key(seed), task_count, shape))
    return episodes, zoo.map_batches(_sample_episode_predictions, learner, episodes, _MAX_BATCH_SIZE)
