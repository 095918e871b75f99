"""The baseline: fine-tunes a timm network in PyTorch with channels last, with settings chosen on validation images.

python experiments/photos/timm_fine_tuning.py data/cifar100-20.npz mobilenetv4_conv_small.e2400_r224_in1k 192

Only the best setting is scored on the test images. Each duration includes loading the model and training it.
"""

import argparse
import time
from typing import NamedTuple

import numpy as np
import timm
import torch
from torch.nn import functional

BATCH_SIZE = 32


class Trial(NamedTuple):
    learning_rate: float
    step_count: int
    freeze_batch_norm: bool


TRIALS = (
    Trial(5e-5, 157, freeze_batch_norm=True),
    Trial(1e-4, 157, freeze_batch_norm=True),
    Trial(2e-4, 157, freeze_batch_norm=True),
    Trial(1e-4, 313, freeze_batch_norm=True),
    Trial(3e-4, 313, freeze_batch_norm=False),
)


def preprocess_images(model, images, image_size):
    mean, std = (
        torch.tensor(model.pretrained_cfg[statistic_name]).view(1, 3, 1, 1) for statistic_name in ("mean", "std")
    )
    images = functional.interpolate(images, size=image_size, mode="bicubic")
    return ((images - mean) / std).contiguous(memory_format=torch.channels_last)


def augment_images(images):
    """Applies a random flip, zoom and translation, of about the strength of kd_jax's `photo` augmentation."""
    transforms = torch.eye(2, 3) * torch.empty(len(images), 1, 1).uniform_(0.77, 1.1)
    transforms[:, 0, 0] *= torch.randn(len(images)).sign()
    transforms[:, :, 2].uniform_(-0.25, 0.25)
    grid = functional.affine_grid(transforms, images.shape, align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def train_model(arguments, images, labels, trial):
    torch.manual_seed(arguments.seed)
    model = timm.create_model(arguments.model, pretrained=True, num_classes=int(labels.max()) + 1)
    model = model.to(memory_format=torch.channels_last).train(not trial.freeze_batch_norm)
    torch.nn.init.zeros_(model.get_classifier().weight)
    optimizer = torch.optim.AdamW(model.parameters(), trial.learning_rate, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, trial.learning_rate, trial.step_count, pct_start=0.1)
    for _ in range(trial.step_count):
        indices = torch.randperm(len(images))[:BATCH_SIZE]
        logits = model(preprocess_images(model, augment_images(images[indices]), arguments.image_size))
        optimizer.zero_grad()
        functional.cross_entropy(logits, labels[indices], label_smoothing=0.1).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


@torch.inference_mode()
def compute_accuracy(model, images, labels, image_size):
    logits = torch.cat([model(preprocess_images(model, batch, image_size)) for batch in images.split(8)])
    return (logits.argmax(1) == labels).float().mean().item()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("archive")
    parser.add_argument("model")
    parser.add_argument("image_size", type=int)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    arrays = np.load(arguments.archive)
    train, val, test = (
        (
            torch.tensor(arrays[f"{split}_images"]).permute(0, 3, 1, 2) / 255,
            torch.tensor(arrays[f"{split}_labels"]).long(),
        )
        for split in ("train", "val", "test")
    )
    trial_results = []
    for trial in TRIALS:
        start_time = time.monotonic()
        model = train_model(arguments, *train, trial)
        training_seconds = time.monotonic() - start_time
        val_accuracy = compute_accuracy(model, *val, arguments.image_size)
        trial_results.append((val_accuracy, trial, model))
        print(f"{trial}: validation {val_accuracy:.1%}, {training_seconds:.0f} s", flush=True)
    _, best_trial, best_model = max(trial_results, key=lambda trial_result: trial_result[0])
    print(f"{best_trial}: test {compute_accuracy(best_model, *test, arguments.image_size):.1%}")


if __name__ == "__main__":
    main()
