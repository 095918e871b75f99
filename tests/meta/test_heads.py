"""Properties of every few-shot head, and the mechanism that defines each one."""

import functools

import chex
import jax
import numpy as np
import pytest
from flax import traverse_util
from scipy.special import expit, softmax
from sklearn.linear_model import Ridge

from kd_jax import data, losses, meta, parallel, training
from kd_jax.errors import UserError

SUPPORT_SIZE, QUERY_COUNT = 4, 15
TARGETS = np.eye(3, dtype="f")[[0, 1, 2, 0]]
QUERY_TARGETS = np.eye(3, dtype="f")[np.arange(QUERY_COUNT) % 3]
MASKS = (np.random.default_rng(0).random((SUPPORT_SIZE + QUERY_COUNT, 4, 4)) < 0.4).astype(np.uint8)
FEATURE_SHAPES = {"embedding": [(6,)], "map": [(4, 4, 6)], "maps": [(4, 4, 3), (2, 2, 5), (1, 1, 6)]}
ALL_HEADS = meta.HEADS | meta.SEGMENTERS
IMAGE_MAML = {"takes_images": True, "width": 4, "steps": 2, "learning_rate": 0.004}
ALL_VARIANTS = [
    *((head_name, {}) for head_name in ALL_HEADS),
    ("maml", IMAGE_MAML),
    ("matching", {"full_context": True}),
]
KEYS = {"params": jax.random.key(0), "sample": jax.random.key(1)}

# Compilation takes longer than execution for these programs.
jit = functools.partial(parallel.jit, fast_compile=True)


@functools.partial(jit, static_argnums=0)
def initialize_params(head, *task):
    return head.init(KEYS, *task, method="loss").get("params", {})


@functools.partial(jit, static_argnums=(0, 1))
def apply_head(head, method, params, *arguments):
    return head.apply({"params": params}, *arguments, method=method, rngs={"sample": KEYS["sample"]})


def predict_after_adaptation(learner, support, targets, queries):
    context = learner.adapt(support, targets)
    return context, learner.predict(context, queries)


predict_after_adaptation_jit = jit(predict_after_adaptation)


def select_examples(tree, indices):
    return jax.tree.map(lambda x: x[indices], tree)


class HeadHarness:
    """A head with initial parameters and one task. Any method argument left as None takes the task's value."""

    def __init__(self, head_name, takes_images=False, **settings):
        self.head = meta.build_head(head_name, ALL_HEADS, **settings)
        shapes = [(8, 8, 1)] if takes_images else FEATURE_SHAPES[self.head.input_kind]
        features = tuple(np.random.default_rng(1).normal(size=(len(MASKS), *shape)).astype("f") for shape in shapes)
        features = features if len(features) > 1 else features[0]
        self.support, self.queries = (
            select_examples(features, slice(SUPPORT_SIZE)),
            select_examples(features, slice(SUPPORT_SIZE, None)),
        )
        is_segmenter = head_name in meta.SEGMENTERS
        self.targets, self.query_targets = np.split(MASKS, [SUPPORT_SIZE]) if is_segmenter else (TARGETS, QUERY_TARGETS)
        self.task = data.Episode(self.support, self.targets, self.queries, self.query_targets)
        self.params = jax.device_get(initialize_params(self.head, *self.task))

    def _run(self, support=None, targets=None, queries=None, params=None):
        inputs = [
            default if override is None else override
            for override, default in zip((support, targets, queries), self.task)
        ]
        return jax.device_get(predict_after_adaptation_jit(meta.Learner(self.head, params or self.params), *inputs))

    def adapt(self, **inputs):
        return self._run(**inputs)[0]

    def predict(self, **inputs):
        return self._run(**inputs)[1]

    def apply(self, method, *arguments, params=None):
        return jax.device_get(apply_head(self.head, method, params or self.params, *arguments))

    def get_zeroed_params(self, *prefixes):
        """Returns the parameters with zeros at each "/"-joined path that starts with one of `prefixes`."""
        return traverse_util.path_aware_map(
            lambda path, x: np.zeros_like(x) if "/".join(path).startswith(prefixes) else x, self.params
        )


get_harness = functools.cache(HeadHarness)


def are_different(actual, expected):
    return not np.allclose(actual, expected, atol=1e-5)


def normalize_rows(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def standardize_rows(x):
    return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)


def compute_class_means(support):
    return np.stack([support[[0, 3]].mean(0), support[1], support[2]])


def compute_protonet_logits(queries, prototypes):
    return -16 / queries.shape[-1] * ((queries[:, None] - prototypes) ** 2).sum(-1)


def compute_initial_gradient(inputs, targets):
    """Returns the inner gradient of a linear classifier whose classes have equal weights. The last row is the bias."""
    return np.pad(inputs, ((0, 0), (0, 1)), constant_values=1).T @ (1 / 3 - targets) * 3 / len(inputs)


@pytest.mark.parametrize(("head_name", "settings"), ALL_VARIANTS)
def test_prediction_is_independent_of_other_queries(head_name, settings):
    harness, permutation = get_harness(head_name, **settings), np.random.default_rng(0).permutation(QUERY_COUNT)
    expected = harness.predict()
    np.testing.assert_allclose(
        harness.predict(queries=select_examples(harness.queries, permutation)), expected[permutation], atol=2e-4
    )
    repeated_queries = select_examples(harness.queries, np.zeros(QUERY_COUNT, int))
    np.testing.assert_allclose(harness.predict(queries=repeated_queries)[0], expected[0], atol=2e-4)


@pytest.mark.parametrize("head_name", ["snail", "parn", "amcg"])
def test_heads_that_reshape_the_query_axis_accept_a_single_query(head_name):
    harness = get_harness(head_name)
    actual = harness.predict(queries=select_examples(harness.queries, slice(1)))
    np.testing.assert_allclose(actual, harness.predict()[:1], atol=2e-4)


@pytest.mark.parametrize(("head_name", "settings"), ALL_VARIANTS)
def test_prediction_depends_on_support_targets(head_name, settings):
    harness = get_harness(head_name, **settings)
    assert are_different(harness.predict(targets=harness.targets[::-1]), harness.predict())


@pytest.mark.parametrize("head_name", ALL_HEADS)
def test_batched_episodes_use_float32_matrix_products_under_a_lower_default(head_name):
    harness = get_harness(head_name)
    with jax.default_matmul_precision("bfloat16"):
        jaxpr = jax.make_jaxpr(meta.Learner.predict_episodes)(
            meta.Learner(harness.head, harness.params), select_examples(harness.task, np.newaxis)
        )
    assert "Precision.HIGHEST" in str(jaxpr)
    assert "Precision.DEFAULT" not in str(jaxpr)


@pytest.mark.parametrize("head_name", ["protonet", "versa"])
def test_predict_episodes_matches_single_episodes_without_query_targets(head_name):
    harness, rng = get_harness(head_name), np.random.default_rng(0)
    support, queries = (rng.normal(size=(3, *array.shape)).astype("f") for array in (harness.support, harness.queries))
    episodes = data.Episode(support, np.tile(TARGETS, (3, 1, 1)), queries, np.full((3, QUERY_COUNT, 3), np.nan))
    actual = jit(meta.Learner.predict_episodes)(meta.Learner(harness.head, harness.params), episodes)
    expected = [
        harness.predict(support=task_support, queries=task_queries)
        for task_support, task_queries in zip(support, queries)
    ]
    np.testing.assert_allclose(actual, expected, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize(("head_name", "settings"), ALL_VARIANTS)
def test_output_layer_names_select_exactly_the_kernels_named_head(head_name, settings):
    harness = get_harness(head_name, **settings)
    labels = training.label_parameters(harness.params, output_layers=harness.head.output_layer_names)
    labels, params = (traverse_util.flatten_dict(tree, sep="/") for tree in (labels, harness.params))
    kernel_paths = [path for path, array in params.items() if array.ndim > 1]
    assert [path for path in kernel_paths if labels[path] == "output"] == [
        path for path in kernel_paths if "head" in path
    ]


def test_transductive_maml_prediction_depends_on_other_queries():
    harness = get_harness("maml", takes_images=True, width=4, transductive=True, output_count=4)
    repeated_queries = harness.queries[np.zeros(QUERY_COUNT, int)]
    assert are_different(harness.predict(queries=repeated_queries)[0], harness.predict()[0])


def test_maml_inference_memory_is_independent_of_inner_steps():
    harness = get_harness("maml", **IMAGE_MAML)

    def measure_temporary_bytes(step_count):
        arguments = meta.Learner(harness.head.clone(steps=step_count), harness.params), *harness.task[:3]
        executable = jax.jit(predict_after_adaptation).lower(*arguments).compile()
        assert np.isfinite(executable(*arguments)[1]).all()
        return executable.memory_analysis().temp_size_in_bytes

    assert measure_temporary_bytes(50) <= 1.2 * measure_temporary_bytes(5)


def test_maml_adapts_by_one_gradient_step():
    harness = get_harness("maml")
    expected = harness.params["start"]["head"] - 0.1 * compute_initial_gradient(harness.support, TARGETS)[:-1]
    np.testing.assert_allclose(harness.adapt()["head"], expected, atol=1e-6)


def test_maml_with_per_class_outputs_updates_every_layer_in_one_step():
    harness = get_harness("maml", takes_images=True, width=4, transductive=True, output_count=4)
    initial_weights, adapted_weights = harness.params["start"], harness.adapt()
    assert (initial_weights["head"].shape, adapted_weights["head"].shape) == ((4, 4), (4, 3))
    assert are_different(adapted_weights["kernel0"], initial_weights["kernel0"])


def test_maml_with_per_class_outputs_rejects_more_classes():
    harness = get_harness("maml", takes_images=True, width=4, transductive=True, output_count=4)
    with pytest.raises(UserError, match=r"ways=4.*got 6"):
        harness.predict(targets=np.eye(SUPPORT_SIZE, 6))


@pytest.mark.parametrize(("head_name", "has_gradient"), [("maml", True), ("fomaml", False)])
def test_only_second_order_maml_differentiates_through_the_support(head_name, has_gradient):
    harness = get_harness(head_name)
    gradient_fn = jit(
        jax.grad(lambda x: harness.head.apply({"params": harness.params}, x, *harness.task[1:], method="loss"))
    )
    assert np.asarray(gradient_fn(harness.support)).any() == has_gradient


def test_maml_output_only_first_step_matches_full_step_meta_gradient():
    harness = get_harness("maml", **IMAGE_MAML)
    head, examples = harness.head, (harness.support, TARGETS)

    def compute_loss(weights):
        return head.apply({"params": {"start": weights}}, *harness.task, method="loss")

    def compute_reference_loss(weights):
        weights = head.resize_output_layer(weights, TARGETS)
        weights = meta.adapt(head.compute_inner_loss, weights, examples, steps=2, learning_rate=head.learning_rate)
        return head.compute_prediction_loss(head.apply_network(weights, harness.queries), QUERY_TARGETS)

    actual, expected = (
        jit(jax.grad(loss_fn))(harness.params["start"]) for loss_fn in (compute_loss, compute_reference_loss)
    )
    chex.assert_trees_all_close(actual, expected, rtol=1e-3, atol=1e-4)
    assert np.abs(actual["kernel0"]).max() > 0.01


@pytest.mark.parametrize(("zeroed_bias", "input_activation"), [((), expit(-4.5)), (("input_head/bias",), 0.5)])
def test_meta_lstm_update_is_gated_gradient_descent(zeroed_bias, input_activation):
    harness = get_harness("meta_lstm")
    params = harness.get_zeroed_params("forget_head/kernel", "input_head/kernel", *zeroed_bias)
    gradient = compute_initial_gradient(harness.support, TARGETS)[:-1]
    expected = expit(5) * params["start"]["head"] - 90 * 0.1 * input_activation * gradient
    np.testing.assert_allclose(harness.adapt(params=params)["head"], expected, atol=1e-5)


def test_meta_lstm_gates_depend_on_the_lstm():
    harness = get_harness("meta_lstm")
    assert are_different(harness.predict(params=harness.get_zeroed_params("reader")), harness.predict())


def test_protonet_logits_are_scaled_distances_to_class_means():
    harness = get_harness("protonet")
    expected = compute_protonet_logits(harness.queries, compute_class_means(harness.support))
    np.testing.assert_allclose(harness.predict(), expected, atol=1e-4)


def test_matching_sums_cosine_attention_per_class():
    harness = get_harness("matching")
    attention = softmax(16 * normalize_rows(harness.queries) @ normalize_rows(harness.support).T, -1)
    np.testing.assert_allclose(softmax(harness.predict(), -1), attention @ TARGETS, atol=1e-5)


def test_matching_full_context_adds_lstm_outputs_to_the_embeddings():
    harness, no_context_logits = get_harness("matching", full_context=True), get_harness("matching").predict()
    np.testing.assert_allclose(harness.predict(params=harness.get_zeroed_params("")), no_context_logits, atol=1e-4)
    assert are_different(harness.predict(), no_context_logits)


@pytest.mark.parametrize("stacked_directions", [False, True])
def test_matching_lstm_directions_are_additive_unless_stacked(stacked_directions):
    harness = get_harness("matching", full_context=True)
    head = harness.head.clone(stacked_directions=stacked_directions)

    def compute_residual(*zeroed_layers):
        embeddings, _ = apply_head(head, "adapt", harness.get_zeroed_params(*zeroed_layers), harness.support, TARGETS)
        return np.asarray(embeddings) - harness.support

    residual_sum = compute_residual("forward") + compute_residual("backward")
    assert are_different(compute_residual(), residual_sum) == stacked_directions


@pytest.mark.parametrize("feature_count", [3, 6], ids=["primal", "dual"])
def test_ridge_logits_match_class_balanced_ridge_regression(feature_count):
    harness = get_harness("ridge")
    support, queries = harness.support[:, :feature_count], harness.queries[:, :feature_count]
    regression = Ridge(1.0, fit_intercept=False).fit(normalize_rows(support), TARGETS, np.array([2, 4, 4, 2]) / 3)
    expected = 25 * regression.predict(normalize_rows(queries))
    np.testing.assert_allclose(harness.predict(support=support, queries=queries), expected, atol=1e-4)


def test_siamese_class_logit_is_its_maximum_pair_logit():
    harness = get_harness("siamese")
    pair_logits = 3 - 8 * abs(harness.queries[:, None] - harness.support).mean(-1)
    np.testing.assert_allclose(harness.predict()[:, 0], pair_logits[:, [0, 3]].max(1), atol=1e-5)


def test_feat_applies_self_attention_to_class_means():
    harness = get_harness("feat")
    means, layers = compute_class_means(harness.support), harness.params["attention"]
    query, key, value = (means @ layers[layer_name]["kernel"][:, 0] for layer_name in ("query", "key", "value"))
    prototypes = standardize_rows(means + softmax(query @ key.T / 6**0.5, -1) @ value @ layers["out"]["kernel"][0])
    expected = compute_protonet_logits(standardize_rows(harness.queries), prototypes)
    np.testing.assert_allclose(harness.predict(), expected, rtol=1e-4, atol=1e-3)


def test_relation_loss_is_squared_error_of_sigmoid_scores():
    harness = get_harness("relation")
    expected = ((expit(harness.predict()) - QUERY_TARGETS) ** 2).sum(1).mean()
    assert harness.apply("loss", *harness.task) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("head_name", "zeroed_layers", "separates_classes"),
    [
        ("relation", (), True),
        ("relation", ("of_class",), False),
        ("parn", ("of_class",), True),
        ("parn", ("of_class", "mix"), False),
    ],
)
def test_relation_heads_compare_by_convolution_and_parn_by_correlation(head_name, zeroed_layers, separates_classes):
    harness = get_harness(head_name)
    logit_range = np.ptp(harness.predict(params=harness.get_zeroed_params(*zeroed_layers)), axis=1).max()
    assert logit_range > 1e-3 if separates_classes else logit_range < 1e-5


def test_lstm_receives_each_label_at_the_next_step():
    harness = get_harness("lstm")
    modified_targets = np.concatenate([TARGETS[:3], TARGETS[1:2]])
    np.testing.assert_array_equal(harness.adapt(targets=modified_targets)[0], harness.adapt()[0])
    assert are_different(harness.predict(targets=modified_targets), harness.predict())


@pytest.mark.parametrize(
    ("head_name", "is_ordered"), [("lstm", True), ("snail", True), ("cnp", False), ("feat", False)]
)
def test_only_sequence_heads_depend_on_support_order(head_name, is_ordered):
    harness = get_harness(head_name)
    logits = harness.predict(support=harness.support[::-1], targets=TARGETS[::-1])
    assert np.allclose(logits, harness.predict(), atol=1e-4) != is_ordered


def test_sequence_head_rejects_more_classes_than_its_ways():
    harness = get_harness("lstm")
    with pytest.raises(UserError, match=r"ways=5.*got 6"):
        harness.predict(targets=np.eye(SUPPORT_SIZE, 6))


def test_mann_writes_to_unused_memory_slots():
    _, memory, *_ = get_harness("mann").adapt()[0]
    assert 3 * SUPPORT_SIZE <= np.sum(abs(memory).max(1) > 0.1) < len(memory)


def test_mann_clears_the_least_used_slot_before_writing():
    harness = get_harness("mann")
    (carry, memory, read_weights, usage, readouts), label, _ = harness.adapt()
    stale_memory = np.full_like(memory, 5.0)  # A memory write adds at most 1 per head.

    def write_query(head):
        return head.cell((carry, stale_memory, read_weights, usage, readouts), (harness.queries[0], label))[0][1]

    assert np.flatnonzero(harness.apply(write_query).max(1) < 2).tolist() == [usage.argmin()]


def test_mann_prediction_depends_on_memory():
    harness = get_harness("mann")
    (carry, memory, *remaining_state), *labels = harness.adapt()
    expected = harness.predict()
    logits, erased_logits = (
        harness.apply("predict", ((carry, task_memory, *remaining_state), *labels), harness.queries)
        for task_memory in (memory, 0 * memory)
    )
    np.testing.assert_allclose(logits, expected, atol=1e-5)
    assert are_different(erased_logits, expected)


@pytest.mark.parametrize(
    ("zeroed_layers", "uses_support"), [(("value",), True), (("conv",), True), (("value", "conv"), False)]
)
def test_snail_reads_the_support_through_attention_and_convolutions(zeroed_layers, uses_support):
    harness = get_harness("snail")
    params = harness.get_zeroed_params(*zeroed_layers)
    logits = harness.predict(params=params, targets=TARGETS[::-1])
    assert are_different(logits, harness.predict(params=params)) == uses_support


def test_cnp_context_is_the_class_mean_of_residual_encodings():
    harness = get_harness("cnp")
    pre_activations = harness.support @ harness.params["encoder0"]["kernel"]
    encodings = (
        harness.support
        + np.where(pre_activations > 0, pre_activations, np.expm1(pre_activations))
        @ harness.params["encoder1"]["kernel"]
    )
    np.testing.assert_allclose(harness.adapt(), compute_class_means(encodings), atol=1e-5)


def test_versa_samples_weights_around_class_means():
    harness = get_harness("versa")
    weights = harness.adapt(params=harness.get_zeroed_params("mean2", "log_deviation1"))
    noise = weights - np.pad(compute_class_means(harness.support), ((0, 0), (0, 1)))
    assert np.sqrt(np.mean(noise**2)) == pytest.approx(np.exp(-3), rel=0.15)
    assert weights.std(0).min() > 0


def test_versa_averages_probabilities_of_sampled_classifiers():
    harness = get_harness("versa")
    probabilities = [
        softmax(harness.queries @ weights[:, :-1].T / 6**0.5 + weights[:, -1], -1) for weights in harness.adapt()
    ]
    np.testing.assert_allclose(np.exp(harness.predict()), np.mean(probabilities, 0), atol=1e-5)


def test_platipus_averages_probabilities_of_sampled_classifiers():
    harness = get_harness("platipus")
    logits = harness.apply("sample_predictions", harness.adapt(), harness.queries)
    assert logits.std(0).min() > 0
    np.testing.assert_allclose(np.exp(harness.predict()), softmax(logits, -1).mean(0), atol=1e-5)


def test_platipus_prediction_ignores_the_posterior():
    harness = get_harness("platipus")
    np.testing.assert_array_equal(harness.predict(params=harness.get_zeroed_params("posterior")), harness.predict())


def test_platipus_loss_adds_kl_from_the_query_conditioned_posterior():
    harness = get_harness("platipus")
    posterior_shift = 0.1 * 0.1 * compute_initial_gradient(harness.queries, QUERY_TARGETS)

    def compute_loss_without_kl(prior_log_std):
        prior_params = {
            f"prior_log_deviation_{weight_name}": np.float32(prior_log_std) for weight_name in ("head", "head_bias")
        }
        kl = prior_log_std + 4 + (np.exp(-8) + posterior_shift**2) / (2 * np.exp(2 * prior_log_std)) - 0.5
        return (
            harness.apply("loss", *harness.task, params=harness.get_zeroed_params("prior_step") | prior_params)
            - 0.01 * kl.sum()
        )

    assert compute_loss_without_kl(-6) == pytest.approx(compute_loss_without_kl(-3), abs=1e-4)


def test_oslsm_logits_are_the_maximum_over_shots():
    harness = get_harness("oslsm")
    repeated_shot_indices = [np.full(SUPPORT_SIZE, shot_index) for shot_index in range(SUPPORT_SIZE)]
    logits = [
        harness.predict(support=select_examples(harness.support, indices), targets=harness.targets[indices])
        for indices in repeated_shot_indices
    ]
    np.testing.assert_allclose(harness.predict(), np.max(logits, 0), atol=1e-4)


def test_oslsm_classifier_weights_repeat_the_predicted_values():
    (weights, *_), head = get_harness("oslsm").adapt(), get_harness("oslsm").head
    assert len(weights) == 4 * head.width + 1
    assert head.width // 2 < len(np.unique(abs(weights))) <= head.width + 1


def test_patch_ridge_regresses_foreground_fractions_and_skips_ignored_patches():
    harness = get_harness("patch_ridge")
    feature_maps = (harness.support[0],) * 3  # The feature maps have the size of the masks.
    masks = np.where(np.arange(4)[:, None] == 0, 255, harness.targets).astype(np.uint8)
    is_valid = masks != 255
    regression = Ridge(0.004 * masks.size, fit_intercept=False).fit(
        normalize_rows(feature_maps[0])[is_valid], masks[is_valid]
    )
    np.testing.assert_allclose(harness.apply("adapt", feature_maps, masks), regression.coef_, atol=1e-4)


def test_patch_ridge_predicts_no_foreground_for_an_empty_support_mask():
    harness = get_harness("patch_ridge")
    assert not harness.predict(targets=0 * harness.targets).argmax(-1).any()
    assert harness.predict().argmax(-1).any()


def test_sg_one_ignores_the_query_when_the_guidance_is_zero():
    harness = get_harness("sg_one")
    assert np.ptp(harness.predict(targets=0 * harness.targets), axis=0).max() < 1e-6
    assert np.ptp(harness.predict(), axis=0).max() > 1e-3


def test_amp_imprints_foreground_and_interpolates_background():
    harness = get_harness("amp")
    levels = harness.apply("build_feature_pyramid", harness.support)
    level_prototypes = jit(lambda: [losses.compute_mask_prototypes(level, harness.targets) for level in levels])()
    for actual, learned_weights, prototypes in zip(
        harness.adapt(), harness.params["background"], level_prototypes, strict=True
    ):
        background, foreground = normalize_rows(np.asarray(prototypes))
        expected = [normalize_rows(0.74 * normalize_rows(learned_weights) + 0.26 * background), foreground]
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("level", range(3))
def test_amcg_uses_the_prototype_of_each_level(level):
    harness = get_harness("amcg")
    prototypes = harness.adapt().copy()
    prototypes[:, level] *= -1
    assert are_different(harness.apply("predict", prototypes, harness.queries), harness.predict())


def test_amcg_fusion_depends_on_shot_order_only_through_the_conv_lstm():
    harness = get_harness("amcg")
    reversed_shots = {
        "support": select_examples(harness.support, slice(None, None, -1)),
        "targets": harness.targets[::-1],
    }
    assert are_different(harness.predict(**reversed_shots), harness.predict())
    params = harness.get_zeroed_params("fusion")
    np.testing.assert_allclose(
        harness.predict(params=params, **reversed_shots), harness.predict(params=params), atol=1e-4
    )


def test_panet_loss_adds_the_alignment_loss():
    harness = get_harness("panet")
    logits = harness.predict()

    def compute_loss_terms(head):
        support, queries = (
            head.build_feature_pyramid(feature_maps)[-1] for feature_maps in (harness.support, harness.queries)
        )
        return head.compute_prediction_loss(logits, harness.query_targets), losses.alignment_loss(
            support, harness.targets, queries, logits
        )

    segmentation_loss, alignment_loss = harness.apply(compute_loss_terms)
    assert alignment_loss > 0.1
    assert harness.apply("loss", *harness.task) == pytest.approx(segmentation_loss + alignment_loss, rel=1e-4)
