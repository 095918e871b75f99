"""Times inference and training steps of imported networks in kd_jax and in timm, alternating between them.

    pip install torch timm
    python experiments/pretrained/speed.py [JOB ...]

Both libraries compute in float32 on the CPU, in one process, with the allocator settings of `runtime.tune_process`.
timm uses the channels-last layout, `inference_mode` and fused AdamW, and the faster of two batch sizes in inference.
A training step is the forward pass, cross-entropy, the backward pass and AdamW. Compilation is timed without a cache.
"""

import argparse
import statistics
import time
from typing import NamedTuple

import jax
import numpy as np
import optax
import timm
import torch
from torch.fx.experimental.optimization import fuse

from kd_jax import parallel, runtime, zoo

CLASS_COUNT, ROUND_COUNT, LEARNING_RATE = 20, 5, 1e-4
INFERENCE_IMAGE_COUNT = 16


class Job(NamedTuple):
    """A network at one input size. With `batch_size=0` it is timed in inference, and otherwise in training."""

    source: str
    architecture: str
    image_size: int
    batch_size: int = 0


_MOBILENET_V4 = ("timm/mobilenetv4_conv_small.e2400_r224_in1k", "mobilenetv4_conv_small")
JOBS = {
    "dinov2": Job("facebook/dinov2-small", "vit_small_patch14_dinov2", 224),
    "dinov2_112": Job("facebook/dinov2-small", "vit_small_patch14_dinov2", 112),
    "resnet18": Job("timm/resnet18.a1_in1k", "resnet18", 224),
    "convnext": Job("timm/convnext_tiny.in12k_ft_in1k", "convnext_tiny", 128),
    "mobilenetv4": Job(*_MOBILENET_V4, 128),
    "mobilenetv2_step": Job("timm/mobilenetv2_100.ra_in1k", "mobilenetv2_100", 96, 32),
    "mobilenetv3_step": Job("timm/mobilenetv3_small_100.lamb_in1k", "mobilenetv3_small_100", 128, 32),
    "mobilenetv4_step": Job(*_MOBILENET_V4, 128, 32),
}


def sample_images(job):
    """Returns the job's [N, H, W, 3] uint8 images."""
    shape = (job.batch_size or INFERENCE_IMAGE_COUNT, job.image_size, job.image_size, 3)
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def create_jax_call(job):
    """Returns a function that runs the job once in kd_jax."""
    model, images = zoo.open_model(job.source), sample_images(job)
    preprocessing = zoo.Preprocessing.from_center_crop(
        images.shape[1:], 1, model.preprocessing.mean, model.preprocessing.std
    )
    model = zoo.Model(model.module, model.variables, preprocessing)
    if not job.batch_size:
        model = jax.device_put(zoo.fold_batch_norm(model))
        return lambda: zoo.embeddings_of(model, images)
    model, optimizer = zoo.replace_head(model, tuple(map(str, range(CLASS_COUNT)))), optax.adamw(LEARNING_RATE)

    def compute_loss(params, batch_stats, images):
        variables = {"params": params, "batch_stats": batch_stats}
        outputs, batch_stats = model.replace_variables(variables).train(images, jax.random.key(0))
        labels = np.arange(len(images)) % CLASS_COUNT
        return optax.softmax_cross_entropy_with_integer_labels(outputs.logits, labels).mean(), batch_stats

    def apply_step(params, batch_stats, optimizer_state, images):
        gradients, batch_stats = jax.grad(compute_loss, has_aux=True)(params, batch_stats, images)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
        return optax.apply_updates(params, updates), batch_stats, optimizer_state

    compiled_step = parallel.jit(apply_step, donate_argnums=(0, 1, 2))
    params, batch_stats = jax.device_put((model.variables["params"], model.variables["batch_stats"]))
    state = [params, batch_stats, jax.jit(optimizer.init)(params)]

    def run_step():
        state[:] = jax.block_until_ready(compiled_step(*state, images))

    return run_step


def create_timm_calls(job):
    """Returns the functions that run the job once in timm, by the name of the variant."""
    options = {"img_size": job.image_size} if job.architecture.startswith("vit") else {}
    network = timm.create_model(job.architecture, num_classes=CLASS_COUNT if job.batch_size else 0, **options)
    network = network.to(memory_format=torch.channels_last)
    images = torch.from_numpy(sample_images(job)).permute(0, 3, 1, 2) / 128 - 1

    @torch.inference_mode()
    def run_inference(network, batch_size):
        for batch in images.split(batch_size):
            network(batch)

    if not job.batch_size:
        variants = {"timm": network.eval()}
        if job.architecture.startswith("resnet"):
            variants["timm, BatchNorm folded"] = fuse(network).to(memory_format=torch.channels_last)
        return {
            variant_name: [
                lambda variant=variant, batch_size=batch_size: run_inference(variant, batch_size)
                for batch_size in (4, 16)
            ]
            for variant_name, variant in variants.items()
        }
    optimizer = torch.optim.AdamW(network.parameters(), LEARNING_RATE, fused=True)

    def run_step():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(images), torch.arange(len(images)) % CLASS_COUNT).backward()
        optimizer.step()

    return {"timm": [run_step]}


def measure_seconds(function):
    """Returns the wall time of `function()`."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def compare_job(job_name):
    """Prints a table row for each timm variant, with the median times."""
    jax_call, timm_calls = create_jax_call(JOBS[job_name]), create_timm_calls(JOBS[job_name])
    first_call_seconds = measure_seconds(jax_call)
    calls = [jax_call, *(call for variant_calls in timm_calls.values() for call in variant_calls)]
    timings_by_round = [{call: measure_seconds(call) for call in calls} for _ in range(ROUND_COUNT + 1)][1:]
    median_seconds = {call: statistics.median(timings[call] for timings in timings_by_round) for call in calls}
    for variant, variant_calls in timm_calls.items():
        jax_seconds, timm_seconds = median_seconds[jax_call], min(median_seconds[call] for call in variant_calls)
        print(
            f"| {job_name} | {jax_seconds * 1000:.0f} ms | {variant} | {timm_seconds * 1000:.0f} ms | "
            f"{timm_seconds / jax_seconds:.2f} | {first_call_seconds - jax_seconds:.1f} s |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", choices=list(JOBS))
    job_names = parser.parse_args().jobs or JOBS
    runtime.tune_process()
    jax.config.update("jax_enable_compilation_cache", False)
    print("| Job | kd_jax | timm variant | timm time | Ratio | Compilation |\n|---|---|---|---|---|---|")
    for job_name in job_names:
        compare_job(job_name)


if __name__ == "__main__":
    main()
