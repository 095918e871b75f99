import json

import numpy as np
import pytest

from kd_jax import data, distill, recipes, zoo
from kd_jax.data.image_hashes import match_image_hashes

SHORT_RUN_OVERRIDES = {"train.steps": 40, "train.optimizer": "adamw", "report": False}
# AdamW compiles faster than Muon, and the teacher needs less than its default width.
QUICKSTART_OVERRIDES = {"teacher.model": "small_16", "teacher.train.optimizer": "adamw", "train.optimizer": "adamw"}


@pytest.fixture(scope="module")
def quickstart_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("quickstart")
    recipes.run("quickstart", directory, QUICKSTART_OVERRIDES)
    return directory


@pytest.fixture(scope="module")
def quickstart_metrics(quickstart_directory):
    return json.loads((quickstart_directory / "results.json").read_text())["metrics"]


@pytest.fixture(scope="module")
def saved_teacher_overrides(tmp_path_factory, teacher_path, write_image_directory):
    """Overrides for distilling from the saved teacher. Runs with equal shapes reuse the compiled training steps."""
    return SHORT_RUN_OVERRIDES | {
        "data.source": write_image_directory(tmp_path_factory.mktemp("labelled")),
        "teacher.source": teacher_path,
        "student.model": "small_4",
        "method": "2*embedding",
        "guard": False,
        "baseline": False,
        "final_fit": False,
    }


def test_quickstart_student_outscores_baseline(quickstart_metrics):
    assert quickstart_metrics["teacher_accuracy"] > 0.95
    assert quickstart_metrics["accuracy"] > quickstart_metrics["baseline_accuracy"] + 0.05


def test_quickstart_first_stage_improves_clustering(quickstart_metrics, quickstart_directory):
    assert quickstart_metrics["nmi_after"] > quickstart_metrics["nmi_before"]
    assert "t-SNE" in (quickstart_directory / "report.html").read_text()


def test_baseline_and_student_train_for_equal_steps(quickstart_directory):
    records = map(json.loads, (quickstart_directory / "metrics.jsonl").read_text().splitlines())
    last_steps = {record["stage"]: record["step"] for record in records}
    assert last_steps["student alone"] == last_steps["student, stage 1"] + last_steps["student, stage 2"]


def test_untrained_teacher_is_rejected_before_it_labels_images(quickstart_directory, quickstart_metrics, tmp_path):
    overrides = QUICKSTART_OVERRIDES | {"teacher.train.steps": 0, "report": False}
    run_results = recipes.run("quickstart", tmp_path, overrides, store=quickstart_directory / "stages")
    assert run_results["metrics"]["accuracy"] == quickstart_metrics["baseline_accuracy"]
    assert "NOT used" in run_results["notes"][-1]
    assert "teacher's outputs, unlabelled" not in run_results["stages"]


def test_mixed_images_are_seeded_convex_combinations_at_any_size():
    grey_levels = np.uint8([40, 200])[:, None, None, None]
    small_images, large_images = (
        distill.create_mixed_images(grey_levels + np.zeros((image_size, image_size, 1), "u1"), 16, data.Augment())
        for image_size in (5, 9)
    )
    assert (small_images[:].min(), small_images[:].max()) == (40, 200)
    assert len(np.unique(small_images[:])) > 20
    np.testing.assert_allclose(large_images[:][:, ::2, ::2], small_images[:], atol=1)
    np.testing.assert_array_equal(small_images[np.array([7, 3])], small_images[:][[7, 3]])


def test_distill_adds_mixed_images_to_small_dataset_by_default(tmp_path, saved_teacher_overrides):
    run_results = recipes.run("distill", tmp_path, saved_teacher_overrides | {"teacher.size": 12})
    assert "6,000 mixed" in run_results["notes"][1]
    assert run_results["metrics"]["accuracy"] > 0.5


def test_final_fit_adds_held_out_images_without_changing_metrics(
    tmp_path, saved_teacher_overrides, write_image_directory, digits
):
    overrides = saved_teacher_overrides | {"data.unlabelled": write_image_directory(tmp_path / "unlabelled", "34")}
    directory = tmp_path / "run"
    first_results = recipes.run("distill", directory, overrides)
    first_logits = zoo.logits_of(zoo.load(directory), digits.val.images)
    assert "20 unlabelled" in first_results["notes"][1]
    source = data.open_source(overrides["data.source"])
    assert match_image_hashes(source, np.load(directory / "trained_on.npy")).sum() == 24

    final_results = recipes.run("distill", directory, overrides | {"final_fit": True})
    assert final_results["stages"]["teacher's outputs"] == "reused"
    assert final_results["metrics"] == first_results["metrics"]
    assert match_image_hashes(source, np.load(directory / "trained_on.npy")).all()
    assert not np.allclose(zoo.logits_of(zoo.load(directory), digits.val.images), first_logits)


@pytest.mark.parametrize("method", ["teacher_finetune", "teacher_svm", "refilled_paper"])
def test_model_initialized_from_teacher_keeps_its_accuracy(tmp_path, teacher_path, method):
    overrides = SHORT_RUN_OVERRIDES | {
        "method": method,
        "data.source": "digits",
        "data.classes": "0:3",
        "data.augment": "none",
        "teacher.source": teacher_path,
        "student.model": teacher_path,
        "train.learning_rate": 0.002,
        "final_fit": False,
        "baseline": False,
    }
    assert recipes.run("distill", tmp_path, overrides)["metrics"]["accuracy"] > 0.85
