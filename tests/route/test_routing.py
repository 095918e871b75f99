import dataclasses
import shutil

import numpy as np
import pytest

from kd_jax import data, inference, route, zoo
from kd_jax.errors import UserError
from kd_jax.route.gate import DomainScores

GEOMETRY = data.Geometry(8, 8, 1)
# [num_experts, N, num_outputs], with the first expert as the best one.
PROBABILITIES = np.array([[[0.6, 0.3, 0.1]], [[0.2, 0.8, 0.0]], [[0.5, 0.2, 0.3]]])
EXPERT_WEIGHTS = np.array([2.0, 1.0, 1.0])


@pytest.fixture(scope="module")
def two_domain_results(workspace, run_router):
    return run_router("two_domains", unseen=[workspace / "noise"])


@pytest.fixture(scope="module")
def three_domain_results(two_domain_results, run_router):
    return run_router("three_domains", ("plain", "large", "inverted"))


@pytest.fixture(scope="module")
def router(workspace, two_domain_results):
    return route.load(workspace / "two_domains")


@pytest.fixture(scope="module")
def rejection_metrics(workspace, run_router):
    return run_router("with_rejection", unseen=[workspace / "noise"], false_rejection=0.1)["metrics"]


@pytest.fixture(scope="module")
def saved_expert(workspace, create_model):
    zoo.save(create_model(classes=("3", "4"), image_size=12), workspace / "saved_expert")
    return f"large={workspace / 'saved_expert'}"


def test_disagreement_is_mean_l1_distance_from_best_expert():
    assert route.disagreement(PROBABILITIES, EXPERT_WEIGHTS) == pytest.approx([(1.0 + 0.4) / 2])


def test_split_disagreement_weights_padding_outputs():
    expected = (0.9 + 0.2) / 2 + 10 * (0.1 + 0.2) / 2
    assert route.split_disagreement(PROBABILITIES, EXPERT_WEIGHTS, 2, 10.0) == pytest.approx([expected])


def test_fusion_is_maximum_weighted_probability():
    assert route.fusion(PROBABILITIES, EXPERT_WEIGHTS) == pytest.approx([0.475])


def test_most_votes_counts_majority_label():
    assert route.most_votes(PROBABILITIES) == [2]


def test_adding_domain_trains_only_its_experts_and_gate(three_domain_results):
    stage_statuses = three_domain_results["stages"]
    assert {stage_name.partition(",")[0] for stage_name, status in stage_statuses.items() if status == "computed"} == {
        "inverted",
        "gate",
    }


def test_adding_domain_keeps_other_expert_files(workspace, three_domain_results, read_model_files):
    original_files = read_model_files(workspace / "two_domains/model/experts")
    assert len(original_files) == 8
    assert original_files.items() <= read_model_files(workspace / "three_domains/model/experts").items()


def test_gate_router_approaches_oracle_accuracy(three_domain_results):
    assert 0.85 < three_domain_results["metrics"]["cdcl"] <= three_domain_results["metrics"]["oracle_cdcl"]


def test_domain_order_does_not_change_router(workspace, three_domain_results, run_router, read_model_files):
    run_router("reordered", ("inverted", "large", "plain"))
    assert read_model_files(workspace / "reordered/model") == read_model_files(workspace / "three_domains/model")


def test_predict_distinguishes_domains_with_same_class_names(workspace, three_domain_results):
    records = inference.predict(workspace / "three_domains", workspace / "inverted/2")
    assert np.mean([(record["domain"], record["label"]) == ("inverted", "2") for record in records]) > 0.85


def test_evaluate_scores_only_images_not_used_in_training(workspace, three_domain_results):
    metrics = inference.evaluate(workspace / "three_domains", workspace / "large")
    assert metrics["images"] == 60 - 36
    assert metrics["cd"] > 0.85


def test_gate_router_runs_only_candidate_experts(router, digits, monkeypatch):
    image_counts, call_domain = [], route.Domain.__call__

    def record_call(domain, images):
        image_counts.append(len(images))
        return call_domain(domain, images)

    monkeypatch.setattr(route.Domain, "__call__", record_call)
    images = digits.train.images[digits.train.labels < 5]
    router(images)
    assert len(images) <= sum(image_counts) < 4 / 3 * len(images)


def test_gate_router_runs_bfloat16_networks_in_float32(router, digits):
    domains = tuple(
        dataclasses.replace(domain, experts=tuple(zoo.set_precision(expert, "bfloat16") for expert in domain.experts))
        for domain in router.domains
    )
    bfloat16_router = dataclasses.replace(router, domains=domains, gate=zoo.set_precision(router.gate, "bfloat16"))
    np.testing.assert_array_equal(bfloat16_router(digits.val.images).confidence, router(digits.val.images).confidence)


@pytest.mark.parametrize(
    ("candidate_share", "expected_label", "expected_confidence"),
    [(0.1, 5, 0.5 * 0.296 / (0.296 + 0.12)), (1.0, 4, 0.5 * 0.6 / 0.97)],
)
def test_select_routes_chooses_only_candidate_domains(candidate_share, expected_label, expected_confidence):
    prior, agreement = np.array([[0.6, 0.37, 0.03]]), np.array([[0.2, 0.8, 0.9]])
    domain_scores = DomainScores(prior, agreement, np.array([[4, 5, 6]]), np.full((1, 3), 0.5), None)
    routes = route.GateRouter((), None, candidate_share=candidate_share).select_routes(domain_scores)
    assert routes.labels == expected_label
    assert routes.confidence == pytest.approx(expected_confidence)


@pytest.mark.parametrize(("rule", "expected_domain"), [("cms_cmm", 0), ("votes", 0), ("fusion", 1)])
def test_rule_router_selects_domain_by_its_rule(router, rule, expected_domain):
    domains = tuple(dataclasses.replace(domain, weights=np.array([3.0, 1.0])) for domain in router.domains)
    unanimous_probabilities = np.array([[[0.45, 0.55]], [[0.4, 0.6]]])
    conflicting_probabilities = np.array([[[0.0, 0.0, 1.0]], [[1.0, 0.0, 0.0]]])
    routes = route.RuleRouter(domains, GEOMETRY, rule).select_routes(
        [unanimous_probabilities, conflicting_probabilities]
    )
    assert (routes.domains, routes.labels) == (expected_domain, (1, 2)[expected_domain])


@pytest.mark.parametrize("rule", route.RULES)
def test_rule_router_predictions_are_unchanged_after_loading(router, digits, tmp_path, rule):
    original_router = route.RuleRouter(router.domains, GEOMETRY, rule, spare_weight=3.0)
    route.save(original_router, tmp_path / "router")
    np.testing.assert_equal(route.load(tmp_path / "router")(digits.val.images), original_router(digits.val.images))


def test_cms_cmm_opt_pads_experts_to_largest_domain(workspace, run_router):
    metrics = run_router("cms_cmm_opt", method="cms_cmm_opt")["metrics"]
    two_class_domain = route.load(workspace / "cms_cmm_opt").domains[0]
    assert [expert.module.outputs for expert in two_class_domain.experts] == [3, 3]
    assert metrics["oracle_cdcl"] > 0.85


def test_saved_expert_replaces_training(saved_expert, run_router):
    stage_names = run_router("with_saved_expert", saved_experts=saved_expert)["stages"]
    assert {stage_name.partition(",")[0] for stage_name in stage_names} == {"plain", "gate"}


def test_cms_cmm_rejects_domain_with_one_expert(saved_expert, run_router):
    with pytest.raises(UserError, match=r"cms_cmm .* large has only one"):
        run_router("one_expert", method="cms_cmm", saved_experts=saved_expert)


def test_fit_rule_rejects_unknown_rule():
    with pytest.raises(UserError, match="Unknown rule 'vote'"):
        route.fit_rule([], GEOMETRY, "vote", [])


def test_fit_gate_rejects_out_of_range_false_rejection():
    with pytest.raises(UserError, match=r"false_rejection must be in \[0, 1\), got 5"):
        route.fit_gate([], None, [], [], false_rejection=5)


def test_assess_rejects_tests_without_known_domain(router):
    with pytest.raises(UserError, match="domains large, plain"):
        route.assess(router, {})


def test_knn_similarity_is_third_largest_cosine_in_predicted_domain():
    angles = np.array([[0.0, 0.1, 0.2, 0.3], [1.0, 1.3, 1.2, 1.1]])
    router = route.GateRouter((), None, reference_embeddings=np.stack([np.cos(angles), np.sin(angles)], -1))
    similarity = router.compute_knn_similarity(np.array([[1.0, 0.0], [1.0, 0.0]]), np.array([1, 0]))
    np.testing.assert_allclose(similarity, np.cos([1.2, 0.2]), rtol=1e-6)


def test_rejection_is_disabled_by_default(two_domain_results):
    assert two_domain_results["metrics"]["rejected"] == two_domain_results["metrics"]["rejected_noise"] == 0


def test_rejection_separates_out_of_distribution_images(rejection_metrics):
    assert rejection_metrics["rejected"] < 0.4 < rejection_metrics["rejected_noise"]


def test_predict_labels_rejected_images(workspace, rejection_metrics):
    records = inference.predict(workspace / "with_rejection", workspace / "noise")
    assert np.mean([record["label"] == "none of these" for record in records]) > 0.4


def test_router_is_independent_of_test_labels(workspace, run_router, read_model_files):
    model_files = []
    for source_name, test_classes in (("original_labels", "34"), ("swapped_labels", "43")):
        shutil.copytree(workspace / "large", workspace / source_name / "train")
        for label, source_label in zip("34", test_classes):
            shutil.copytree(workspace / "large" / source_label, workspace / source_name / "test" / label)
        domains = [workspace / "plain", f"large={workspace / source_name}"]
        run_router(f"{source_name}_run", false_rejection=0.1, domains=domains)
        model_files.append(read_model_files(workspace / f"{source_name}_run/model"))
    assert model_files[0]
    assert model_files[0] == model_files[1]


def test_evaluate_scores_test_split_without_duplicates(workspace, two_domain_results, tmp_path):
    shutil.copytree(workspace / "large", tmp_path / "test")
    shutil.copytree(workspace / "large", tmp_path / "train")
    actual = inference.evaluate(workspace / "two_domains", f"large={tmp_path}")
    expected = inference.evaluate(workspace / "two_domains", workspace / "large")
    assert (actual["images"], expected.pop("images")) == (60, 60 - 36)
    assert {metric_name: actual[f"deduplicated_{metric_name}"] for metric_name in expected} == expected
