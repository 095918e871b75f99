"""Each loss against a direct NumPy implementation of its definition, and on degenerate inputs."""

import functools
import itertools

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, rel_entr, softmax
from scipy.stats import pearsonr, zscore

from kd_jax import losses, parallel
from kd_jax.distill.embedding_statistics import EmbeddingStatistics
from kd_jax.losses import relations

rng = np.random.default_rng(0)
LABELS = np.array([0, 1, 2, 0, 1, 0, 4, 2, 0, 1])
STUDENT_EMBEDDING, TEACHER_EMBEDDING = rng.normal(size=(10, 5)), rng.normal(size=(10, 7))
STUDENT_LOGITS, TEACHER_LOGITS = 3 * rng.normal(size=(2, 10, 6))
STUDENT_FEATURE_MAP, TEACHER_FEATURE_MAP = rng.normal(size=(10, 2, 2, 3)), rng.normal(size=(10, 4, 4, 5))


def normalize_vectors(x, axis=-1):
    return x / np.linalg.norm(x, axis=axis, keepdims=True)


def compute_distances(x):
    return np.linalg.norm(x[:, None] - x, axis=-1)


def compute_kl(student_logits, teacher_logits):
    return rel_entr(softmax(teacher_logits, -1), softmax(student_logits, -1)).sum(-1)


def compute_huber(x):
    return np.where(abs(x) < 1, x**2 / 2, abs(x) - 0.5).mean()


def pool_feature_map(x):
    return x.reshape(10, 2, 2, 2, 2, -1).mean((2, 4))


def compute_reference_triplet_kl(student_embedding, teacher_embedding, labels, temperatures=(4, 4), margin=None):
    student_distances, teacher_distances = (
        compute_distances(normalize_vectors(array)) for array in (student_embedding, teacher_embedding)
    )
    divergences = []
    for anchor_index, positive_index in itertools.permutations(range(len(labels)), 2):
        negative_indices, anchor_distances = (
            np.flatnonzero(labels != labels[anchor_index]),
            student_distances[anchor_index],
        )
        if labels[anchor_index] != labels[positive_index] or not len(negative_indices):
            continue
        candidate_indices = [
            index
            for index in negative_indices
            if 0 < anchor_distances[index] - anchor_distances[positive_index] < (margin or np.inf)
        ]
        if not margin:
            candidate_indices = [
                min(candidate_indices, key=anchor_distances.__getitem__)
                if candidate_indices
                else max(negative_indices, key=anchor_distances.__getitem__)
            ]
        if candidate_indices:
            column_indices = [positive_index, *candidate_indices]
            teacher_scores = -teacher_distances[anchor_index, column_indices] / temperatures[1]
            divergences.append(compute_kl(-anchor_distances[column_indices] / temperatures[0], teacher_scores))
    return np.mean(divergences) if divergences else 0.0


def compute_reference_ncm_kl(logits, teacher_embedding, labels, use_distance=False):
    present_classes = np.unique(labels)
    centres = np.stack([teacher_embedding[labels == label].mean(0) for label in present_classes])
    scores = (
        -((teacher_embedding[:, None] - centres) ** 2).sum(-1)
        if use_distance
        else teacher_embedding @ normalize_vectors(centres).T
    )
    return compute_kl(logits[:, present_classes] / 2, scores / 2).mean()


def compute_reference_standardized_kl(student_logits, teacher_logits):
    return 4 * compute_kl(zscore(student_logits, 1, ddof=1) / 2, zscore(teacher_logits, 1, ddof=1) / 2).mean()


def compute_reference_decoupled_kl(student_logits, teacher_logits, labels):
    divergences = []
    for student_row, teacher_row, label in zip(student_logits / 4, teacher_logits / 4, labels):
        target_probabilities = np.array([softmax(teacher_row)[label], softmax(student_row)[label]])
        target_kl = rel_entr(*target_probabilities) + rel_entr(*(1 - target_probabilities))
        divergences.append(target_kl + 8 * compute_kl(np.delete(student_row, label), np.delete(teacher_row, label)))
    return 16 * np.mean(divergences)


def compute_reference_dist(student_logits, teacher_logits):
    student_logits, teacher_logits = softmax(student_logits / 4, 1), softmax(teacher_logits / 4, 1)
    return 16 * (2 - sum(pearsonr(student_logits, teacher_logits, axis=axis).statistic.mean() for axis in (0, 1)))


def compute_reference_attention(student_feature_map, teacher_feature_map):
    student_feature_map, teacher_feature_map = (
        normalize_vectors((array**2).mean(-1).reshape(10, -1))
        for array in (student_feature_map, pool_feature_map(teacher_feature_map))
    )
    return ((student_feature_map - teacher_feature_map) ** 2).mean()


def compute_reference_selectivity(student_feature_map, teacher_feature_map):
    student_feature_map, teacher_feature_map = (
        normalize_vectors(array.reshape(10, 4, -1), 1)
        for array in (student_feature_map, pool_feature_map(teacher_feature_map))
    )
    return sum(
        factor * ((left_feature_map[..., None] * right_feature_map[:, :, None]).sum(1) ** 2).mean()
        for factor, left_feature_map, right_feature_map in (
            (1, student_feature_map, student_feature_map),
            (1, teacher_feature_map, teacher_feature_map),
            (-2, student_feature_map, teacher_feature_map),
        )
    )


def compute_reference_rkd_distance(student_embedding, teacher_embedding):
    student_embedding, teacher_embedding = (
        matrix / matrix[matrix > 0].mean() for matrix in map(compute_distances, (student_embedding, teacher_embedding))
    )
    return compute_huber(student_embedding - teacher_embedding)


def compute_reference_rkd_angle(student_embedding, teacher_embedding):
    student_embedding, teacher_embedding = (
        (array - array[:, None]) / compute_distances(array)[..., None].clip(1e-12)
        for array in (student_embedding, teacher_embedding)
    )
    return compute_huber(
        student_embedding @ student_embedding.swapaxes(1, 2) - teacher_embedding @ teacher_embedding.swapaxes(1, 2)
    )


def compute_reference_similarity(student_feature_map, teacher_feature_map):
    student_feature_map, teacher_feature_map = (
        normalize_vectors(np.einsum("ahwc,bhwc->ab", array, array))
        for array in (student_feature_map, teacher_feature_map)
    )
    return ((student_feature_map - teacher_feature_map) ** 2).mean()


def compute_reference_pkt(student_embedding, teacher_embedding):
    similarities = (
        (normalize_vectors(array) @ normalize_vectors(array).T + 1) / 2
        for array in (student_embedding, teacher_embedding)
    )
    student_embedding, teacher_embedding = (matrix / matrix.sum(1, keepdims=True) for matrix in similarities)
    return (teacher_embedding * np.log((teacher_embedding + 1e-7) / (student_embedding + 1e-7))).mean()


def compute_reference_hierarchical_error(student_feature_map, teacher_feature_map):
    """Takes 4x4 maps, for which the size 4 is skipped."""
    error = student_feature_map - teacher_feature_map
    return ((error**2).mean() + (pool_feature_map(error) ** 2).mean() / 2 + (error.mean((1, 2)) ** 2).mean() / 4) / 1.75


def compute_reference_multi_level_kl(student_logits, teacher_logits, standardize=False):
    scores = [zscore(array, 1, ddof=1) if standardize else array for array in (student_logits, teacher_logits)]
    loss = 0
    for temperature in range(2, 7):
        loss += temperature**2 * compute_kl(scores[0] / temperature, scores[1] / temperature).mean()
        probabilities = softmax(np.stack([student_logits, teacher_logits]) / temperature, -1)
        for subscripts in ("mbc,mdc->mbd", "mbc,mbd->mcd"):  # The batch level, then the class level.
            student_gram, teacher_gram = np.einsum(subscripts, probabilities, probabilities)
            loss += ((student_gram - teacher_gram) ** 2).sum() / len(student_gram)
    return loss


partial, TRIPLET_INPUTS = functools.partial, (STUDENT_EMBEDDING, TEACHER_EMBEDDING, LABELS)
LOSS_CASES = {
    "triplet": (losses.triplet_kl, compute_reference_triplet_kl, TRIPLET_INPUTS),
    "triplet, sorted": (
        parallel.disable_cpu_kernels()(losses.triplet_kl),
        compute_reference_triplet_kl,
        TRIPLET_INPUTS,
    ),
    "triplet, paper": (
        partial(losses.triplet_kl, student_temperature=1.0),
        partial(compute_reference_triplet_kl, temperatures=(1, 4)),
        TRIPLET_INPUTS,
    ),
    "triplet, all": (
        partial(losses.triplet_kl, negatives="all", margin=0.4),
        partial(compute_reference_triplet_kl, margin=0.4),
        TRIPLET_INPUTS,
    ),
    "ncm": (losses.local_ncm_kl, compute_reference_ncm_kl, (STUDENT_LOGITS, TEACHER_EMBEDDING, LABELS)),
    "ncm, paper": (
        partial(losses.local_ncm_kl, score="distance"),
        partial(compute_reference_ncm_kl, use_distance=True),
        (STUDENT_LOGITS, TEACHER_EMBEDDING, LABELS),
    ),
    "kd": (
        losses.soft_target_kl,
        lambda student_logits, teacher_logits: 16 * compute_kl(student_logits / 4, teacher_logits / 4).mean(),
        (STUDENT_LOGITS, TEACHER_LOGITS),
    ),
    "standardized": (losses.standardized_kl, compute_reference_standardized_kl, (STUDENT_LOGITS, TEACHER_LOGITS)),
    "dkd": (losses.decoupled_kl, compute_reference_decoupled_kl, (STUDENT_LOGITS, TEACHER_LOGITS, LABELS)),
    "dist": (losses.dist_correlation, compute_reference_dist, (STUDENT_LOGITS, TEACHER_LOGITS)),
    "at": (losses.attention_transfer, compute_reference_attention, (STUDENT_FEATURE_MAP, TEACHER_FEATURE_MAP)),
    "nst": (losses.neuron_selectivity, compute_reference_selectivity, (STUDENT_FEATURE_MAP, TEACHER_FEATURE_MAP)),
    "fitnet": (
        losses.hint_error,
        lambda student_feature_map, teacher_feature_map: (
            (student_feature_map - pool_feature_map(teacher_feature_map)) ** 2
        ).mean(),
        (STUDENT_FEATURE_MAP, TEACHER_FEATURE_MAP[..., :3]),
    ),
    "vid": (
        partial(losses.variational_information, variance=5.0),
        lambda student_feature_map, teacher_feature_map: (
            ((student_feature_map - pool_feature_map(teacher_feature_map)) ** 2 / 5 + np.log(5)).mean() / 2
        ),
        (STUDENT_FEATURE_MAP, TEACHER_FEATURE_MAP[..., :3]),
    ),
    "rkd_distance": (losses.rkd_distance, compute_reference_rkd_distance, (STUDENT_EMBEDDING, TEACHER_EMBEDDING)),
    "rkd_angle": (losses.rkd_angle, compute_reference_rkd_angle, (STUDENT_EMBEDDING, TEACHER_EMBEDDING)),
    "sp": (losses.similarity_preserving, compute_reference_similarity, (STUDENT_FEATURE_MAP, TEACHER_FEATURE_MAP)),
    "pkt": (losses.probabilistic_transfer, compute_reference_pkt, (STUDENT_EMBEDDING, TEACHER_EMBEDDING)),
    "hierarchical": (
        losses.hierarchical_error,
        compute_reference_hierarchical_error,
        (TEACHER_FEATURE_MAP[::-1], TEACHER_FEATURE_MAP),
    ),
    "mlkd": (losses.multi_level_kl, compute_reference_multi_level_kl, (STUDENT_LOGITS, TEACHER_LOGITS)),
    "mlkd, standardized": (
        partial(losses.multi_level_kl, standardize=True),
        partial(compute_reference_multi_level_kl, standardize=True),
        (STUDENT_LOGITS, TEACHER_LOGITS),
    ),
    "cosine": (
        losses.cosine_distance,
        lambda student_embedding, teacher_embedding: (
            1 - (normalize_vectors(student_embedding) * normalize_vectors(teacher_embedding)).sum(1).mean()
        ),
        (STUDENT_EMBEDDING, TEACHER_EMBEDDING[:, :5]),
    ),
}


@functools.cache
def compile_loss(case_name):
    return jax.jit(jax.value_and_grad(LOSS_CASES[case_name][0], (0, 1)))


@pytest.mark.parametrize("case_name", LOSS_CASES)
def test_loss_and_gradient_match_reference(case_name):
    _, reference_fn, (student_input, *extra_inputs) = LOSS_CASES[case_name]
    loss_value, (gradient, teacher_gradient) = compile_loss(case_name)(student_input, *extra_inputs)
    assert loss_value == pytest.approx(reference_fn(student_input, *extra_inputs), rel=1e-4)
    for perturbation in 1e-6 * np.random.default_rng(1).normal(size=(3, *student_input.shape)):
        expected_change = (
            reference_fn(student_input + perturbation, *extra_inputs)
            - reference_fn(student_input - perturbation, *extra_inputs)
        ) / 2
        assert np.sum(gradient * perturbation) == pytest.approx(expected_change, rel=2e-3)
    assert not teacher_gradient.any()


@pytest.mark.parametrize("case_name", LOSS_CASES)
@pytest.mark.parametrize("fill_value", [0.0, 1.5])
def test_loss_is_finite_for_constant_inputs(case_name, fill_value):
    student_input, teacher_input, *extra_inputs = LOSS_CASES[case_name][2]
    for input_pair in (
        (np.full_like(student_input, fill_value), teacher_input),
        (np.full_like(student_input, fill_value), np.full_like(teacher_input, fill_value)),
    ):
        loss_value, (gradient, _) = compile_loss(case_name)(*input_pair, *extra_inputs)
        assert np.isfinite(loss_value)
        assert np.isfinite(gradient).all()


@pytest.mark.parametrize("case_name", ["triplet", "triplet, sorted"])
@given(st.lists(st.integers(0, 4), min_size=10, max_size=10))
def test_triplet_kl_matches_reference_for_any_labels(case_name, labels):
    labels = np.array(labels)
    assert compile_loss(case_name)(STUDENT_EMBEDDING, TEACHER_EMBEDDING, labels)[0] == pytest.approx(
        compute_reference_triplet_kl(STUDENT_EMBEDDING, TEACHER_EMBEDDING, labels), rel=1e-3
    )


@pytest.mark.parametrize("case_name", ["triplet", "triplet, sorted"])
def test_triplet_kl_skips_negative_tied_with_positive(case_name):
    student_embedding, labels = np.array([[1.0, 0], [0, 1], [0, 1], [-1, -0.5]]), np.array([0, 0, 1, 2])
    expected = compute_reference_triplet_kl(student_embedding, TEACHER_EMBEDDING[:4], labels)
    assert compile_loss(case_name)(student_embedding, TEACHER_EMBEDDING[:4], labels)[0] == pytest.approx(
        expected, rel=1e-3
    )


@pytest.mark.parametrize("labels", [np.arange(10), np.zeros(10, int), np.zeros(1, int)])
@pytest.mark.parametrize("case_name", ["triplet", "triplet, sorted", "triplet, all"])
def test_triplet_kl_is_zero_without_triplets(labels, case_name):
    loss_value, (gradient, _) = compile_loss(case_name)(
        STUDENT_EMBEDDING[: len(labels)], TEACHER_EMBEDDING[: len(labels)], labels
    )
    assert loss_value == 0
    assert not gradient.any()


def test_local_ncm_kl_has_zero_gradient_for_absent_classes():
    _, (gradient, _) = compile_loss("ncm")(STUDENT_LOGITS, TEACHER_EMBEDDING, LABELS)
    assert not gradient[:, [3, 5]].any()
    assert gradient[:, [0, 1, 2, 4]].all()


def test_local_ncm_kl_with_centres_covers_all_classes():
    centres = np.random.default_rng(2).normal(size=(6, 7))
    expected = compute_kl(STUDENT_LOGITS / 2, TEACHER_EMBEDDING @ normalize_vectors(centres).T / 2).mean()
    assert losses.local_ncm_kl(STUDENT_LOGITS, TEACHER_EMBEDDING, LABELS, centres=centres) == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.parametrize("case_name", ["triplet", "ncm"])
def test_loss_matches_reference_under_vmap(case_name):
    loss_fn, reference_fn, (student_embedding, teacher_embedding, labels) = LOSS_CASES[case_name]
    label_batches = np.stack([labels, labels // 2])
    batch_losses = jax.jit(jax.vmap(loss_fn, (None, None, 0)))(student_embedding, teacher_embedding, label_batches)
    np.testing.assert_allclose(
        batch_losses, [reference_fn(student_embedding, teacher_embedding, batch) for batch in label_batches], rtol=1e-4
    )


@pytest.mark.parametrize("case_name", ["sp", "pkt", "mlkd"])
def test_global_batch_returns_reference_loss_on_every_shard(case_name):
    loss_fn, reference_fn, arguments = LOSS_CASES[case_name]
    shards = [array.reshape(2, 5, *array.shape[1:]) for array in arguments]
    shard_losses = jax.jit(jax.vmap(parallel.global_batch(loss_fn, "shards"), axis_name="shards"))(*shards)
    np.testing.assert_allclose(shard_losses, [reference_fn(*arguments)] * 2, rtol=1e-4)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("case_name", ["kd", "standardized", "dkd", "dist", "ncm"])
def test_loss_is_finite_for_extreme_logits(case_name, dtype):
    logits, labels = jnp.array([[200, -200], [-200, 200]], dtype), np.array([0, 0])
    loss_value, (gradient, _) = compile_loss(case_name)(*(logits, -logits, labels)[: len(LOSS_CASES[case_name][2])])
    assert np.isfinite(loss_value)
    assert np.isfinite(gradient.astype("float32")).all()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_decoupled_kl_has_zero_non_target_term_for_two_classes(dtype):
    logits = jnp.array([[200, -200], [-200, 200]], dtype)
    assert jax.jit(partial(losses.decoupled_kl, target_weight=0.0))(logits, -logits, np.array([0, 0])) == 0


def test_rkd_angle_in_padded_chunks_matches_single_chunk(monkeypatch):
    expected_loss, (expected_gradient, _) = compile_loss("rkd_angle")(STUDENT_EMBEDDING, TEACHER_EMBEDDING)
    monkeypatch.setattr(relations, "_TRIPLES_PER_CHUNK", 400)  # 3 chunks of 4 vertices, for a batch of 10.
    loss_value, gradient = jax.jit(jax.value_and_grad(losses.rkd_angle))(STUDENT_EMBEDDING, TEACHER_EMBEDDING)
    assert loss_value == pytest.approx(float(expected_loss), rel=1e-5)
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-7)


def test_rkd_angle_memory_is_quadratic_in_batch_size():
    batch_size = 1024
    embedding = jax.ShapeDtypeStruct((batch_size, 8), np.float32)
    program = jax.jit(jax.value_and_grad(losses.rkd_angle)).lower(embedding, embedding).compile()
    assert program.memory_analysis().temp_size_in_bytes < 32 * 4 * batch_size**2


def test_class_centres_average_multi_hot_labels():
    labels = np.array([[1, 1, 0], [0, 1, 0]], np.float32)
    np.testing.assert_array_equal(losses.compute_class_centres(np.array([[2.0], [6.0]]), labels, 3), [[2], [4], [0]])


def collect_dot_precisions(jaxpr):
    precisions = {equation.params["precision"] for equation in jaxpr.eqns if "precision" in equation.params}
    return precisions.union(*map(collect_dot_precisions, jax.extend.core.subjaxprs(jaxpr)))


STATISTICS = EmbeddingStatistics(np.zeros(7), np.eye(7), np.zeros((6, 7)))
MATMUL_CASES = {
    name: (loss, arguments)
    for name, (loss, _, arguments) in LOSS_CASES.items()
    if name not in ("kd", "standardized", "dkd", "dist", "cosine")
} | {
    "whitening": (lambda embedding: STATISTICS.whiten(embedding).sum(), (TEACHER_EMBEDDING,)),
    "spread": (losses.spread_loss, (STUDENT_EMBEDDING,)),
    "alignment": (
        losses.alignment_loss,
        (STUDENT_FEATURE_MAP, np.ones((10, 4, 4), int), STUDENT_FEATURE_MAP, STUDENT_FEATURE_MAP[..., :2]),
    ),
}


@pytest.mark.parametrize("case_name", MATMUL_CASES)
def test_matrix_products_request_highest_precision(case_name):
    loss_fn, arguments = MATMUL_CASES[case_name]
    with jax.default_matmul_precision("bfloat16"):
        jaxpr = jax.make_jaxpr(jax.value_and_grad(loss_fn))(*arguments).jaxpr
    assert collect_dot_precisions(jaxpr) == {(jax.lax.Precision.HIGHEST,) * 2}


def test_cross_entropy_ignores_out_of_range_labels():
    expected = -np.log(softmax(STUDENT_LOGITS, 1)[0, 2])
    assert losses.cross_entropy(STUDENT_LOGITS[:3], np.array([2, 255, -1])) == pytest.approx(expected, rel=1e-5)


def test_multi_label_cross_entropy_applies_sigmoid():
    assert losses.cross_entropy(STUDENT_LOGITS, np.ones_like(STUDENT_LOGITS), multi_label=True) == pytest.approx(
        -np.log(expit(STUDENT_LOGITS)).mean(), rel=1e-5
    )


def test_importing_losses_skips_flax_orbax_and_tfds(run_python):
    assert (
        run_python(
            "-c", "import sys, kd_jax.losses; print({'orbax', 'tensorflow_datasets', 'flax'} & set(sys.modules))"
        ).strip()
        == "set()"
    )
