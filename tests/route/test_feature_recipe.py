"""Tests of the `router` recipe's feature gate. The backbone is the classifier of digits that other tests share."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

from kd_jax import data, inference, route, zoo
from kd_jax.data import lazy_decoding
from kd_jax.errors import UserError
from kd_jax.recipes.steps import router_features
from kd_jax.zoo.hub import HubError

THREE_DOMAINS = ("plain", "large", "inverted")


def list_computed_stages(run_results):
    return [stage_name for stage_name, status in run_results["stages"].items() if status == "computed"]


@pytest.fixture(scope="module")
def run_feature_router(run_router, teacher_path):
    def run_recipe(*arguments, **overrides):
        return run_router(*arguments, **{"gate.backbone": teacher_path, "experts": ()} | overrides)

    return run_recipe


@pytest.fixture(scope="module")
def two_domain_results(run_feature_router, workspace):
    return run_feature_router("features_two", false_rejection=0.1, unseen=[workspace / "noise"])


@pytest.fixture(scope="module")
def three_domain_results(run_feature_router, two_domain_results):
    return run_feature_router("features_three", THREE_DOMAINS)


@pytest.fixture(scope="module")
def constant_backbone_path(teacher, tmp_path_factory):
    """A backbone whose features are the same for all images."""
    path = tmp_path_factory.mktemp("constant") / "model"
    preprocessing = dataclasses.replace(teacher.preprocessing, std=(1e30,))
    zoo.save(dataclasses.replace(teacher, preprocessing=preprocessing), path)
    return path


@pytest.fixture(scope="module")
def constant_backbone_results(run_router, constant_backbone_path):
    return run_router("constant_backbone", report=True, **{"gate.backbone": constant_backbone_path})


@pytest.fixture
def unreachable_hub(monkeypatch):
    def raise_hub_error(source):
        raise HubError(f"Cannot download {source}.")

    monkeypatch.setattr(zoo, "open_model", raise_hub_error)


def test_feature_router_is_accurate_without_training(three_domain_results):
    assert three_domain_results["step_seconds"] == {}
    assert three_domain_results["metrics"]["cdcl"] > 0.85


def test_adding_domain_computes_only_its_features(three_domain_results):
    assert {stage_name.partition(",")[0] for stage_name in list_computed_stages(three_domain_results)} == {"inverted"}


def test_adding_domain_keeps_other_domain_files(workspace, three_domain_results, read_model_files):
    original_files = read_model_files(workspace / "features_two/model/gate")
    assert len(original_files) == 4
    assert original_files.items() <= read_model_files(workspace / "features_three/model/gate").items()


def test_removing_domain_decodes_only_timed_images(run_feature_router, three_domain_results, monkeypatch):
    decoded_images = []

    def record_image(encoded_image, geometry):
        decoded_images.append(encoded_image)
        return data.read_image(encoded_image, geometry)

    monkeypatch.setattr(lazy_decoding, "read_image", record_image)
    monkeypatch.setattr("kd_jax.route.profiling._MAX_TIMED_BACKBONE_IMAGES", 2)
    run_feature_router("features_removed", ("plain", "inverted"))
    assert len(decoded_images) == 2


def test_domain_order_does_not_change_feature_router(
    workspace, run_feature_router, three_domain_results, read_model_files
):
    run_feature_router("features_reordered", THREE_DOMAINS[::-1])
    expected = read_model_files(workspace / "features_three/model")
    assert read_model_files(workspace / "features_reordered/model") == expected


def test_feature_router_is_independent_of_test_labels(workspace, run_feature_router, read_model_files, tmp_path):
    model_files = []
    for test_classes in ("34", "43"):
        shutil.copytree(workspace / "large", tmp_path / test_classes / "train")
        for label, source_label in zip("34", test_classes):
            shutil.copytree(workspace / "large" / source_label, tmp_path / test_classes / "test" / label)
        domains = [workspace / "plain", f"large={tmp_path / test_classes}"]
        run_feature_router(f"features_{test_classes}", false_rejection=0.1, domains=domains)
        model_files.append(read_model_files(workspace / f"features_{test_classes}/model"))
    assert model_files[0]
    assert model_files[0] == model_files[1]


def test_loaded_feature_router_reproduces_run_metrics(workspace, two_domain_results):
    router = route.load(workspace / "features_two")
    test_splits = {
        domain.name: data.split_source(data.open_source(workspace / domain.name)).read(router.geometry).test
        for domain in router.domains
    }
    actual = route.assess(router, test_splits).overall
    assert actual == {metric_name: two_domain_results["metrics"][metric_name] for metric_name in actual}


def test_predict_distinguishes_feature_domains_with_same_class_names(workspace, three_domain_results):
    records = inference.predict(workspace / "features_three", workspace / "inverted/2")
    assert np.mean([(record["domain"], record["label"]) == ("inverted", "2") for record in records]) > 0.8


def test_feature_router_rejects_noise_images(two_domain_results):
    assert two_domain_results["metrics"]["rejected"] < 0.3
    assert two_domain_results["metrics"]["rejected_noise"] > 0.9


def test_per_class_limits_images_of_statistics(workspace, run_feature_router):
    run_feature_router("features_limited", **{"gate.per_class": 7})
    assert route.load(workspace / "features_limited").domains[1].embedding_statistics.counts.tolist() == [7, 7, 7]


def test_screening_skips_experts_and_gate_that_cannot_be_more_accurate(run_feature_router):
    run_results = run_feature_router("features_screened", experts="small_4")
    assert run_results["metrics"]["features_validation_cdcl"] == 1
    assert [stage_name for stage_name in run_results["stages"] if not stage_name.endswith("features")] == []


def test_disabled_screening_measures_trained_gate(run_router, teacher_path):
    run_results = run_router("features_unscreened", screening=False, **{"gate.backbone": teacher_path})
    assert "gate_validation_cdcl" in run_results["metrics"]


def test_auto_chooses_trained_gate_if_it_is_more_accurate(workspace, constant_backbone_results):
    assert isinstance(route.load(workspace / "constant_backbone"), route.GateRouter)
    assert constant_backbone_results["metrics"]["cdcl"] > 0.85


def test_report_lists_cost_of_both_gates(workspace, constant_backbone_results):
    table = json.loads((workspace / "constant_backbone/figures.json").read_text())[0]
    assert [row[0] for row in table["rows"]] == ["gate (chosen)", "features"]
    assert {"Size", "Latency, one image"} <= set(table["header"])


def test_experts_predict_labels_if_more_accurate_than_head(workspace, run_router, constant_backbone_path):
    run_router("features_experts", method="features", **{"gate.backbone": constant_backbone_path})
    assert inference.evaluate(workspace / "features_experts", workspace / "plain")["oracle_cdcl"] > 0.85


def test_head_replaces_less_accurate_saved_expert(workspace, run_feature_router, create_model, tmp_path):
    zoo.save(create_model(classes=("3", "4")), tmp_path / "untrained")
    run_feature_router("features_head", saved_experts=f"large={tmp_path / 'untrained'}")
    assert not (workspace / "features_head/model/experts").exists()


def test_auto_trains_gate_if_default_backbone_is_unavailable(run_router, unreachable_hub, monkeypatch):
    monkeypatch.setattr("kd_jax.recipes.steps.router_networks.choose_default_architecture", lambda *_: "small_8")
    run_results = run_router("offline", **{"gate.model": "auto"})
    assert "gate" in run_results["stages"]
    assert "could not be downloaded" in " ".join(run_results["notes"])


@pytest.mark.parametrize("overrides", [{"method": "features"}, {"gate.backbone": "owner/model"}])
def test_unavailable_required_backbone_error_names_offline_method(run_router, unreachable_hub, overrides):
    with pytest.raises(UserError, match=r"config\.method=gate .* offline"):
        run_router("offline_error", **overrides)


def test_backbone_is_rejected_for_method_without_feature_gate(run_feature_router):
    with pytest.raises(UserError, match=r"config\.gate\.backbone requires .* got 'votes'"):
        run_feature_router("unused_backbone", method="votes")


@pytest.mark.parametrize(("input_size", "requested_size", "expected"), [(8, 0, 8), (224, 0, 140), (224, 56, 56)])
def test_open_backbone_limits_default_input_size(teacher, tmp_path, input_size, requested_size, expected):
    preprocessing = zoo.Preprocessing.from_center_crop((input_size, input_size, 1), 0.8, (0.5,), (0.25,))
    zoo.save(dataclasses.replace(teacher, preprocessing=preprocessing), tmp_path / "model")
    backbone = router_features.open_backbone(str(tmp_path / "model"), requested_size, "crop")
    assert backbone.preprocessing.geometry.shape == backbone.preprocessing.input_shape == (expected, expected, 1)


def test_backbone_features_are_independent_of_expert_geometry(workspace, run_feature_router, two_domain_results):
    run_feature_router("features_small_experts", **{"data.size": 4, "data.channels": 3})
    actual, expected = (
        route.load(workspace / run_name).domains[0] for run_name in ("features_small_experts", "features_two")
    )
    np.testing.assert_array_equal(actual.embedding_statistics.means, expected.embedding_statistics.means)
