"""The explicit versions of kd_jax's own code in cache keys.

Increment an entry whenever a change can alter the values that its code returns for the same arguments: arithmetic,
PRNG key splits, initialization, a constant, or the structure of the result. Cached stages that depend on the entry
are then recomputed. Do not increment it for comments, docstrings or refactoring that preserves results.
"""

# Dotted name -> version. An entry applies to the object of that name and to everything defined inside it, so a
# package's entry also covers its helper functions. Increment the narrowest entry that every affected key includes.
VERSIONS = {
    # Numerical code that several stages share.
    "kd_jax.losses": 1,
    "kd_jax.metrics": 1,
    "kd_jax.models": 2,
    "kd_jax.zoo": 2,
    # Image and mask decoding, augmentation, and the sampling of batches and episodes.
    "kd_jax.data": 1,
    # The training loop, the optimizers and the tasks.
    "kd_jax.training": 1,
    "kd_jax.training.supervised.SupervisedTask": 1,
    "kd_jax.distill": 1,
    "kd_jax.distill.task.DistillationTask": 1,
    "kd_jax.amalgamate": 2,
    "kd_jax.amalgamate.calibration": 1,
    "kd_jax.amalgamate.tasks": 1,
    "kd_jax.amalgamate.dual_gan": 1,
    "kd_jax.meta": 1,
    "kd_jax.meta.heads": 2,
    "kd_jax.meta.task.MetaTraining": 1,
    "kd_jax.route": 1,
    # Functions passed to `Stages.compute` and `Stages.cache_model_outputs`.
    "kd_jax.distill.teacher_outputs": 1,
    "kd_jax.meta.feature_cache": 1,
    "kd_jax.recipes.steps.classifier_training": 1,
    "kd_jax.report.embeddings": 1,
}

# A key contains only the objects that are passed to a stage. These are the entries that such objects call without
# holding a reference to them. Every training stage includes `kd_jax.training` through `fit`.
DEPENDENCIES = {
    "kd_jax.training": ("kd_jax.data", "kd_jax.losses", "kd_jax.metrics", "kd_jax.models", "kd_jax.zoo"),
    "kd_jax.meta": ("kd_jax.losses", "kd_jax.models"),
    "kd_jax.amalgamate": ("kd_jax.models", "kd_jax.zoo"),
    "kd_jax.route": ("kd_jax.data", "kd_jax.losses"),
    "kd_jax.zoo": ("kd_jax.data", "kd_jax.models"),
}


def get_code_versions(qualified_name: str) -> dict[str, int]:
    """Returns the entries of `VERSIONS` that apply to a dotted name, with their `DEPENDENCIES`."""
    scopes = [scope for scope in VERSIONS if f"{qualified_name}.".startswith(f"{scope}.")]
    return {
        dotted_name: VERSIONS[dotted_name] for scope in scopes for dotted_name in (scope, *DEPENDENCIES.get(scope, ()))
    }
