"""Training students with the built-in methods."""

import copy

import jax
import numpy as np
import pytest

from kd_jax import data, distill, models, training, zoo
from kd_jax.distill import task
from kd_jax.distill.batches import DistillationTransform
from kd_jax.distill.embedding_statistics import EmbeddingStatistics
from kd_jax.errors import UserError

PLAN = training.Plan(steps=4, batch_size=16, optimizer="sgd", learning_rate=0.01)
ALL_METHODS = "+".join(distill.get_builtin_methods())
# Fewer feature maps and a single view keep the compilation short.
SINGLE_VIEW_METHODS = (
    "refilled(first_stage=0)+embedding+kd+fitnet+at(blocks=-1)+nst(blocks=-1)+vid(blocks=-1)+dkd+dist+standardized_kd"
    "+rkd+sp+pkt+crd(width=8)+reviewkd(max_stage_count=1)+simkd+function_matching(mixup=0)"
)


def flatten_variables(model):
    return np.concatenate([array.ravel() for array in jax.tree.leaves(model.variables)])


def test_methods_without_projector_trace_between_different_architectures():
    student, teacher = (
        zoo.create_abstract_model(
            models.build(architecture, 10), zoo.Preprocessing(data.Geometry(image_size, image_size, 1))
        )
        for architecture, image_size in (("conv4_4", 8), ("wrn_10_1", 12))
    )
    teacher_shapes = task.OutputShapes.from_model(teacher)
    (embedding_dim,) = teacher_shapes.embedding
    statistics = EmbeddingStatistics(
        np.zeros(embedding_dim, "f"), np.eye(embedding_dim, dtype="f"), np.zeros((10, embedding_dim), "f")
    )
    constants = task.DistillationConstants(student, statistics, np.arange(10), np.arange(4), teacher_shapes)
    terms = tuple(term for term in distill.parse_method(ALL_METHODS).all_terms if term.name != "simkd")
    distillation_task = task.DistillationTask(terms, 1.0, PLAN)
    sub_batch = {"images": np.zeros((4, 8, 8, 1), np.uint8), "labels": np.arange(4), "example_indices": np.arange(4)}

    def run_step(transform, constants, key):
        return distillation_task.step(
            distillation_task.init(constants, key), constants, transform((sub_batch,), key), key
        )[1]

    transform = DistillationTransform(teacher, data.Augment(), 10, has_strong_view=True)
    metrics = jax.eval_shape(run_step, transform, constants, jax.random.key(0))
    expected_names = ["loss", "cross_entropy", *(term.name for term in distillation_task.terms)]
    assert {metric_name: metric_value.shape for metric_name, metric_value in metrics.items()} == dict.fromkeys(
        expected_names, ()
    )


@pytest.fixture(scope="module")
def all_methods_run(teacher_outputs, create_model):
    """The log of a run with `SINGLE_VIEW_METHODS`, the teacher's variables from before it, and its student."""
    teacher_variables, records = copy.deepcopy(teacher_outputs.teacher.variables), []
    method = distill.parse_method(SINGLE_VIEW_METHODS)
    plan = PLAN.replace(steps=100, optimizer="adamw")
    stages = training.Stages(log=records.append)
    (student,) = distill.distil(create_model(), teacher_outputs, method, plan=plan, stages=stages)
    return records, teacher_variables, student


@pytest.mark.parametrize("term_name", [term.name for term in distill.parse_method(SINGLE_VIEW_METHODS).terms])
def test_training_reduces_term(all_methods_run, term_name):
    term_losses = [record[term_name] for record in all_methods_run[0]]
    assert np.mean(term_losses[-20:]) < np.mean(term_losses[:4])


def test_training_leaves_teacher_unchanged(all_methods_run, teacher_outputs):
    jax.tree.map(np.testing.assert_array_equal, all_methods_run[1], teacher_outputs.teacher.variables)


def test_simkd_student_keeps_teacher_head_under_weight_decay(all_methods_run, teacher):
    heads = (model.variables["params"]["head"] for model in (all_methods_run[2], teacher))
    jax.tree.map(np.testing.assert_array_equal, *heads)


def test_saved_simkd_student_classifies_test_images(all_methods_run, digits, tmp_path):
    zoo.save(all_methods_run[2], tmp_path / "model")
    assert training.score(zoo.load(tmp_path / "model"), digits.test)["accuracy"] > 0.5


@pytest.fixture(scope="module")
def kd_student(teacher_outputs, create_model):
    return distill.distil(create_model(), teacher_outputs, "kd", plan=PLAN)[-1]


def test_online_teacher_matches_stored_outputs(kd_student, teacher_outputs, create_model):
    student = distill.distil(create_model(), teacher_outputs, "kd", plan=PLAN, online=True)[-1]
    np.testing.assert_allclose(flatten_variables(student), flatten_variables(kd_student), atol=1e-5)


def test_streamed_outputs_match_outputs_in_memory(kd_student, teacher, digits, create_model, monkeypatch):
    monkeypatch.setenv("KD_JAX_MEMORY_MB", "0")
    streamed_outputs = distill.study(teacher, digits.train)
    assert isinstance(streamed_outputs.transfer_sets[0].outputs["embedding"], data.LazyArray)
    student = distill.distil(create_model(), streamed_outputs, "kd", plan=PLAN)[-1]
    np.testing.assert_array_equal(flatten_variables(student), flatten_variables(kd_student))


def test_zero_factor_methods_match_supervised_training_with_mixup_and_balancing(teacher, digits, create_model):
    train = data.Dataset(digits.train.images, np.repeat([0, 1, 2], [200, 90, 10]), digits.train.classes)
    options = {"plan": PLAN, "augment": data.Augment(mixup=1.0), "smoothing": 0.1}
    (student,) = distill.distil(create_model(), distill.study(teacher, train), "0*kd+0*refilled", **options)
    baseline = training.train_classifier(create_model(), train, **options)
    np.testing.assert_allclose(flatten_variables(student), flatten_variables(baseline), atol=1e-6)


def test_distil_matches_teacher_logits_by_class_name(teacher, create_model):
    train, _, test = data.load("digits", classes=("3", "7"), per_class=20)
    method = distill.Method(distill.parse_method("kd").terms, label_weight=0.0)
    plan = PLAN.replace(steps=60, optimizer="adamw")
    student = distill.distil(create_model(classes=("3", "7")), distill.study(teacher, train), method, plan=plan)[-1]
    assert training.score(student, test)["accuracy"] > 0.9


def test_validate_method_rejects_logit_term_if_teacher_lacks_class(teacher, create_model):
    with pytest.raises(UserError, match=r"dkd compares logits.* classes x"):
        distill.validate_method(distill.parse_method("refilled+dkd"), create_model(classes=("3", "x")), teacher)


@pytest.mark.parametrize(
    ("teacher_name", "classes", "error_pattern"),
    [
        ("small_4", ("0", "x"), "simkd reuses the teacher's head, but the teacher lacks the classes x"),
        ("conv4_4", ("0", "1"), "simkd requires a built-in teacher whose logits .* got Conv4"),
        ("dinov2_small", ("0", "1"), "simkd requires a built-in teacher whose logits .* got VisionTransformer"),
    ],
)
def test_validate_method_rejects_simkd_without_reusable_head(teacher_name, classes, error_pattern):
    student = zoo.Model(models.build("small_4", 2), {}, None, classes)
    teacher = zoo.Model(models.build(teacher_name, 2), {}, None, ("0", "1"))
    with pytest.raises(UserError, match=error_pattern):
        distill.validate_method(distill.parse_method("simkd"), student, teacher)


def test_validate_method_rejects_label_term_for_multi_label_student(teacher, create_model):
    with pytest.raises(UserError, match="triplet_kl, local_ncm_kl requires one label per image"):
        distill.validate_method(distill.parse_method("refilled+rkd"), create_model(multi_label=True), teacher)


def test_validate_method_rejects_block_index_out_of_range(teacher, create_model):
    term = distill.LossTerm("deep", lambda student_map: 0, blocks=(-1, 9))
    with pytest.raises(UserError, match="deep requires at least 10 feature maps, but the student returns"):
        distill.validate_method(distill.Method((term,)), create_model(), teacher)
