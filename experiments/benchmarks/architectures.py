"""Measures each architecture's training step time and throughput, counting three times the forward FLOPs.

python experiments/benchmarks/architectures.py [NAME ...]
"""

import sys

import jax
import numpy as np
import timing

from kd_jax import data, models, parallel, runtime, training, zoo

CIFAR_SHAPE, OMNIGLOT_SHAPE, PHOTO_SHAPE = (64, 32, 32, 3), (128, 28, 28, 1), (16, 112, 112, 3)
INPUT_SHAPES = {
    **dict.fromkeys(("small_24", "wrn_16_2", "resnet_20", "resnet12_16", "vgg_16", "densenet_12"), CIFAR_SHAPE),
    **dict.fromkeys(("repvgg_16", "vovnet_16", "resnest_16"), CIFAR_SHAPE),
    **dict.fromkeys(("conv4", "relation_conv4_32", "deformable_conv4_32"), OMNIGLOT_SHAPE),
    **dict.fromkeys(("resnet18", "mobilenet_0.5", "mobilenetv2_100", "dinov2_small"), PHOTO_SHAPE),
}

if __name__ == "__main__":
    runtime.tune_process()
    task, key = training.SupervisedTask(training.Plan(optimizer="sgd")), jax.random.key(0)
    train_step = parallel.jit(task.step)
    print("| Architecture | Batch | Step, ms | GFLOP/s |\n|---|---|---|---|")
    for architecture in sys.argv[1:] or INPUT_SHAPES:
        input_shape = INPUT_SHAPES[architecture]
        model = zoo.create(models.build(architecture, 100), zoo.Preprocessing(data.Geometry(*input_shape[1:])))
        step_arguments = jax.device_put(
            (task.init(model, key), model, (timing.sample_normal(*input_shape), np.arange(input_shape[0]) % 100), key)
        )
        step_seconds = timing.measure_median_seconds(
            lambda step_arguments=step_arguments: train_step(*step_arguments), jax.block_until_ready
        )
        gigaflops_per_second = 3 * zoo.count_flops(model) * input_shape[0] / step_seconds / 1e9
        print(
            f"| {architecture} | {'x'.join(map(str, input_shape))} "
            f"| {step_seconds * 1e3:.0f} | {gigaflops_per_second:.0f} |",
            flush=True,
        )
