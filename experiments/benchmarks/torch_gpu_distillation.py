"""The PyTorch implementation for gpu.py: logit distillation from WRN-40-2 to WRN-16-2 on CIFAR-100.

It uses bfloat16, channels last, a fused optimizer, and data and augmentation on the GPU. The variant "graph" also
compiles the networks and captures the whole step in one CUDA graph. The runs of one process share compiled networks.
"""

import argparse
import json
import time

import numpy as np
import torch
import torch_networks as networks
from torch import nn
from torch.nn import functional
from torch_networks import DEVICE

TEMPERATURE, WARMUP_STEPS = 4.0, 3
MEAN, STD = (0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)


def compute_soft_target_kl(student_logits, teacher_logits, temperature=TEMPERATURE):
    """Returns the soft-target KL loss of [B, C] `student_logits` and `teacher_logits` at `temperature`."""
    student_log_probs, teacher_log_probs = (
        (logits / temperature).log_softmax(1) for logits in (student_logits, teacher_logits)
    )
    return temperature**2 * functional.kl_div(
        student_log_probs, teacher_log_probs, reduction="batchmean", log_target=True
    )


def compute_kd_loss(student_logits, teacher_logits, labels):
    """Returns the KD training loss of [B, C] `student_logits` and `teacher_logits` and [B] `labels`."""
    return 0.1 * functional.cross_entropy(student_logits, labels) + 0.9 * compute_soft_target_kl(
        student_logits, teacher_logits
    )


def compute_standardized_kd_loss(student_logits, teacher_logits, labels):
    """Returns the standardized KD training loss of [B, C] `student_logits` and `teacher_logits` and [B] `labels`."""
    standardized_logits = [
        (logits - logits.mean(1, keepdim=True)) / logits.std(1, keepdim=True)
        for logits in (student_logits, teacher_logits)
    ]
    return 0.1 * functional.cross_entropy(student_logits, labels) + 9 * compute_soft_target_kl(
        *standardized_logits, temperature=2.0
    )


def compute_dkd_loss(student_logits, teacher_logits, labels):
    """Returns the DKD training loss of [B, C] `student_logits` and `teacher_logits` and [B] `labels`."""
    is_target = labels[:, None] == torch.arange(student_logits.shape[1], device=labels.device)
    masked_logits = [logits.masked_fill(is_target, -1e4) for logits in (student_logits, teacher_logits)]
    binary_logits = [
        torch.stack([(logits * is_target).sum(1), TEMPERATURE * (non_target_logits / TEMPERATURE).logsumexp(1)], 1)
        for logits, non_target_logits in zip((student_logits, teacher_logits), masked_logits)
    ]
    decoupled_loss = compute_soft_target_kl(*binary_logits) + 8 * compute_soft_target_kl(*masked_logits)
    return functional.cross_entropy(student_logits, labels) + decoupled_loss


def compute_dist_loss(student_logits, teacher_logits, labels):
    """Returns the DIST training loss of [B, C] `student_logits` and `teacher_logits` and [B] `labels`."""
    probabilities = [(logits / TEMPERATURE).softmax(1) for logits in (student_logits, teacher_logits)]
    correlations = [
        functional.cosine_similarity(*(array - array.mean(axis, keepdim=True) for array in probabilities), axis).mean()
        for axis in (0, 1)
    ]
    return functional.cross_entropy(student_logits, labels) + 2 * TEMPERATURE**2 * (2 - sum(correlations))


LOSSES = {
    "kd": compute_kd_loss,
    "dkd": compute_dkd_loss,
    "dist": compute_dist_loss,
    "standardized_kd": compute_standardized_kd_loss,
}


def create_teacher():
    """Returns WRN-40-2 in bfloat16, with each BatchNorm that follows a convolution folded into it."""
    teacher = networks.create_wide_resnet(40, 2, 100).eval()
    for unit in teacher.modules():
        if isinstance(unit, networks.WideUnit):
            unit.body = nn.Sequential(nn.utils.fuse_conv_bn_eval(*unit.body[:2]), *unit.body[2:])
    return teacher.requires_grad_(False).to(DEVICE, torch.bfloat16, memory_format=torch.channels_last)


def capture_step(run_step):
    """Returns a function that replays `run_step` as one CUDA graph."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARMUP_STEPS):
            run_step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_step()
    return graph.replay


def train_student(student, compute_logits, compute_loss, example_count, options):
    """Trains `student` from new weights, and returns the seconds per step after the first tenth of the steps."""
    for layer in student.modules():
        getattr(layer, "reset_parameters", lambda: None)()
    learning_rate = torch.tensor(0.05, device=DEVICE)
    optimizer = torch.optim.SGD(student.parameters(), learning_rate, 0.9, weight_decay=5e-4, fused=True)
    epoch_count = (options.steps + WARMUP_STEPS + 1) * options.batch_size // example_count + 1
    example_order = torch.cat([torch.randperm(example_count, device=DEVICE) for _ in range(epoch_count)])
    positions = torch.arange(options.batch_size, device=DEVICE)

    def run_step():
        optimizer.zero_grad()
        compute_loss(*compute_logits(example_order[positions])).backward()
        optimizer.step()
        positions.add_(options.batch_size)

    step = capture_step(run_step) if options.variant == "graph" else run_step
    synchronize, first_timed_step = getattr(torch, DEVICE).synchronize, options.steps // 10
    for step_index in range(options.steps):
        if step_index == first_timed_step:
            synchronize()
            start_time = time.perf_counter()
        if step_index in (int(0.5 * options.steps), int(0.7 * options.steps)):
            learning_rate.mul_(0.1)
        step()
    synchronize()
    return (time.perf_counter() - start_time) / (options.steps - first_timed_step)


def main(options):
    """Trains the students that the CLI `options` select. `options.variant="graph"` compiles and captures the step."""
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    arrays = {
        array_name: torch.as_tensor(array, device=DEVICE) for array_name, array in np.load(options.arrays).items()
    }
    padded_images, labels = functional.pad(arrays["images"], (0, 0, 4, 4, 4, 4)), arrays["labels"].long()
    mean, std = (255 * torch.tensor(statistic, device=DEVICE) for statistic in (MEAN, STD))
    teacher, student = (
        create_teacher(),
        networks.create_wide_resnet(16, 2, 100).to(DEVICE, memory_format=torch.channels_last),
    )

    def normalize_images(images):
        return ((images - mean) / std).permute(0, 3, 1, 2).bfloat16()

    def compute_logits(indices):
        images = normalize_images(networks.augment_images(padded_images[indices]))
        with torch.no_grad():
            teacher_logits = teacher(images)[0]
        return student(images)[0], teacher_logits, labels[indices]

    compile_function = torch.compile if options.variant == "graph" else lambda function: function
    compute_logits, step_seconds = compile_function(compute_logits), []
    for method in options.methods:
        step_seconds.append(
            train_student(student.train(), compute_logits, compile_function(LOSSES[method]), len(labels), options)
        )
        with torch.no_grad():
            logits = torch.cat(
                [student.eval()(normalize_images(batch))[0] for batch in arrays["test_images"].split(2000)]
            )
        assert logits.isfinite().all(), f"method={method} produced non-finite test logits"
    print(json.dumps({"step_seconds": sum(step_seconds) / len(step_seconds)}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arrays", help="an .npz file with images, labels and test_images")
    parser.add_argument("variant", choices=("eager", "graph"))
    parser.add_argument("batch_size", type=int)
    parser.add_argument("steps", type=int)
    parser.add_argument("methods", nargs="+", choices=LOSSES, help="the methods; each trains one student")
    main(parser.parse_args())
