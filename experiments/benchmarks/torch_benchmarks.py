"""The PyTorch implementation of each benchmark: channels last, data in memory, and no Python loop over images."""

import itertools
import json
from pathlib import Path

import numpy as np
import timing
import torch
import torch_networks as networks
from torch import nn
from torch.nn import functional
from torch_networks import DEVICE

# On a CPU, the activations of this many images fit in its cache.
INFERENCE_BATCH_SIZE = 4096 if timing.ON_GPU else 128


def time_call(function, end_to_end=False):
    """Returns the median seconds of `function()`. See `timing.measure_median_seconds` for `end_to_end`."""
    return timing.measure_median_seconds(function, lambda _: getattr(torch, DEVICE).synchronize(), end_to_end)


def compile_variant(function, variant):
    """Compiles `function` if `variant` is "torch.compile", with CUDA graphs, which matter most for small steps."""
    return torch.compile(function, mode="reduce-overhead") if variant == "torch.compile" else function


def copy_to_device(array):
    """Returns `array` as a tensor on `DEVICE`."""
    return torch.as_tensor(array, device=DEVICE)


def convert_to_float_batch(images):
    """Converts [B, H, W, C] uint8 images to channels-last [B, C, H, W] floats in [0, 1]."""
    return copy_to_device(images).permute(0, 3, 1, 2) / 255


def compute_pairwise_distances(embeddings):
    """Returns the [B, B] Euclidean distances between the L2-normalized rows of [B, E] `embeddings`."""
    embeddings = functional.normalize(embeddings)
    return (2 - 2 * embeddings @ embeddings.T).clamp_min(1e-12).sqrt()


def compute_triplet_loss(student_embedding, teacher_embedding, labels):
    """Returns the triplet KL divergence of [B, E] `student_embedding` and `teacher_embedding` with [B] `labels`."""
    student_distances, teacher_distances = (
        compute_pairwise_distances(student_embedding),
        compute_pairwise_distances(teacher_embedding),
    )
    with torch.no_grad():
        is_same_class = labels[:, None] == labels
        sorted_distances, order = student_distances.masked_fill(is_same_class, torch.inf).sort(1)
        anchor_indices, positive_indices = is_same_class.clone().fill_diagonal_(False).nonzero(as_tuple=True)
        rank = torch.searchsorted(sorted_distances, student_distances, right=True)[anchor_indices, positive_indices]
        negative_indices = order[anchor_indices, torch.minimum(rank, (~is_same_class).sum(1)[anchor_indices] - 1)]
    logits, target_logits = (
        (distances[anchor_indices, negative_indices] - distances[anchor_indices, positive_indices]) / 4
        for distances in (student_distances, teacher_distances)
    )
    return (
        target_logits.sigmoid() * (target_logits - logits)
        + functional.softplus(logits)
        - functional.softplus(target_logits)
    ).mean()


def compute_nearest_centres_loss(logits, teacher_embedding, labels):
    """Returns the KL divergence of [B, C] `logits` from the class-centre scores of [B, E] `teacher_embedding`."""
    present_classes, class_indices = labels.unique(return_inverse=True)
    centres = functional.normalize(
        teacher_embedding.new_zeros(len(present_classes), teacher_embedding.shape[1]).index_add_(
            0, class_indices, teacher_embedding
        )
    )
    return functional.kl_div(
        (logits[:, present_classes] / 2).log_softmax(1),
        (teacher_embedding @ centres.T / 2).softmax(1),
        reduction="batchmean",
    )


def compute_rkd_loss(student_embedding, teacher_embedding):
    """Returns the weighted RKD distance and angle losses of [B, E] `student_embedding` and `teacher_embedding`."""

    def compute_relations(embeddings):
        pair_distances = torch.cdist(embeddings, embeddings) * (1 - torch.eye(len(embeddings), device=DEVICE))
        directions = functional.normalize(embeddings[None] - embeddings[:, None], dim=2)
        mean_distance = pair_distances.sum() / (len(embeddings) * (len(embeddings) - 1))
        return pair_distances / mean_distance, directions @ directions.transpose(1, 2)

    distances, angles = zip(compute_relations(student_embedding), compute_relations(teacher_embedding))
    return 25 * functional.smooth_l1_loss(*distances) + 50 * functional.smooth_l1_loss(*angles)


def compute_nst_loss(student_features, teacher_features):
    """Returns the neuron selectivity loss of [B, H, W, C] `student_features` and `teacher_features`."""
    student_features, teacher_features = (
        functional.normalize(feature_maps.flatten(1, 2), dim=1) for feature_maps in (student_features, teacher_features)
    )

    def compute_mean_kernel(first_feature_maps, second_feature_maps):
        return (first_feature_maps.transpose(1, 2) @ second_feature_maps).square().mean()

    self_similarity = compute_mean_kernel(student_features, student_features) + compute_mean_kernel(
        teacher_features, teacher_features
    )
    return self_similarity - 2 * compute_mean_kernel(student_features, teacher_features)


LOSSES = {"triplet": compute_triplet_loss, "rkd": compute_rkd_loss, "nst": compute_nst_loss}


def benchmark_loss(loss_name, variant):
    """Times the loss `loss_name`: "triplet", "rkd" or "nst". It is compiled if `variant` is "torch.compile"."""
    student_input, *constant_inputs = map(copy_to_device, timing.create_loss_inputs(loss_name))
    loss_function = compile_variant(LOSSES[loss_name], variant)

    def compute_gradient():
        return torch.autograd.grad(loss_function(student_input.requires_grad_(), *constant_inputs), student_input)[0]

    return {"seconds": time_call(compute_gradient), "gradient_norm": float(compute_gradient().norm())}


def create_sgd(model):
    """Returns a fused Nesterov SGD optimizer for the parameters of `model`."""
    return torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True, fused=True)


def apply_optimizer_step(optimizer, loss_value):
    """Backpropagates the scalar `loss_value`, and applies one update of `optimizer`."""
    optimizer.zero_grad()
    loss_value.backward()
    optimizer.step()


def benchmark_step(architecture, variant):
    """Times an SGD step of `architecture`. `variant` is "default layout", "channels last" or "torch.compile"."""
    constructors = {
        "wrn_16_2": lambda: networks.create_wide_resnet(16, 2, 100),
        "resnet_20": lambda: networks.create_resnet(20, 100),
        "mobilenet_0.5": lambda: networks.create_mobilenet(0.5, 100),
        "conv4": lambda: networks.create_conv4(100),
    }
    layout = torch.contiguous_format if variant == "default layout" else torch.channels_last
    model = constructors[architecture]().to(DEVICE, memory_format=layout)
    images = copy_to_device(timing.sample_normal(*timing.STEP_INPUT_SHAPES[architecture])).permute(0, 3, 1, 2)
    images = torch.empty_like(images, memory_format=layout).copy_(images)
    labels, optimizer = copy_to_device(np.arange(len(images)) % 100), create_sgd(model)
    compute_loss = compile_variant(lambda images, labels: functional.cross_entropy(model(images)[0], labels), variant)
    return {"seconds": time_call(lambda: apply_optimizer_step(optimizer, compute_loss(images, labels)))}


class MamlNetwork(nn.Module):
    def __init__(self, weights):
        super().__init__()
        for parameter_name, array in weights.items():
            array = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array
            self.register_parameter(parameter_name, nn.Parameter(torch.tensor(array).contiguous()))

    def forward(self, x):
        for index in range(4):
            x = functional.conv2d(x, getattr(self, f"kernel{index}"), stride=2, padding=1)
            bias = getattr(self, f"bias{index}")
            x = functional.batch_norm(x, None, None, x.new_ones(64), bias, True, eps=1e-3).relu()
        return x.mean((2, 3)) @ self.head + self.head_bias


def benchmark_maml(library):
    """Times a MAML meta-step. `library` is "torch.func", "torch.compile", "higher" or "torchopt"."""
    weights, *images = timing.create_maml_inputs()
    model, learning_rate = MamlNetwork(weights).to(DEVICE), timing.MAML_LEARNING_RATE
    labels = copy_to_device(np.arange(5))
    support, queries = (copy_to_device(array).permute(0, 1, 4, 2, 3).contiguous() for array in images)

    def compute_loss(params, task_images):
        return functional.cross_entropy(torch.func.functional_call(model, params, task_images), labels)

    def compute_torch_func_task_loss(params, task_support, task_queries):
        gradients = torch.func.grad(compute_loss)(params, task_support)
        return compute_loss(
            {
                parameter_name: parameter - learning_rate * gradients[parameter_name]
                for parameter_name, parameter in params.items()
            },
            task_queries,
        )

    def compute_higher_task_loss(task_support, task_queries):
        import higher

        inner_sgd = torch.optim.SGD(model.parameters(), learning_rate)
        with higher.innerloop_ctx(model, inner_sgd, copy_initial_weights=False) as (inner_model, optimizer):
            optimizer.step(functional.cross_entropy(inner_model(task_support), labels))
            return functional.cross_entropy(inner_model(task_queries), labels)

    def compute_torchopt_task_loss(task_support, task_queries):
        import torchopt

        params = dict(model.named_parameters())
        adapted_params = torchopt.FuncOptimizer(torchopt.sgd(learning_rate)).step(
            compute_loss(params, task_support), tuple(params.values())
        )
        return compute_loss(dict(zip(params, adapted_params)), task_queries)

    compute_task_losses = compile_variant(torch.func.vmap(compute_torch_func_task_loss, (None, 0, 0)), library)

    def compute_gradient():
        model.zero_grad()
        if library in ("torch.func", "torch.compile"):
            compute_task_losses(dict(model.named_parameters()), support, queries).mean().backward()
        else:
            compute_task_loss = compute_higher_task_loss if library == "higher" else compute_torchopt_task_loss
            for task in zip(support, queries):
                (compute_task_loss(*task) / len(support)).backward()
        return model.kernel0.grad

    return {"seconds": time_call(compute_gradient), "gradient_norm": float(compute_gradient().norm())}


@torch.inference_mode()
def benchmark_episodes(npz_path, variant):
    """Times ProtoNet episodes on `npz_path`. `variant` is "once" or "each episode": when images are embedded."""
    test_arrays, rng = np.load(npz_path), np.random.default_rng(0)
    images = convert_to_float_batch(test_arrays["images"])
    indices_by_class = np.argsort(test_arrays["labels"], kind="stable").reshape(-1, 20)
    model = networks.create_conv4(1).eval().to(DEVICE, memory_format=torch.channels_last)
    layers = []
    for convolution, norm, relu, pooling in itertools.batched(model.body, 4):
        layers += [nn.utils.fuse_conv_bn_eval(convolution, norm), relu, pooling]
    model.body = nn.Sequential(*layers)

    def evaluate_episodes():
        batches = images.split(INFERENCE_BATCH_SIZE // 2)
        cached_embeddings = torch.cat([model(batch)[1] for batch in batches]) if variant == "once" else None
        for _ in range(600):
            classes = rng.choice(len(indices_by_class), 5, replace=False)
            indices = rng.permuted(indices_by_class[classes], axis=1)[:, :16].ravel()
            embeddings = model(images[indices])[1] if cached_embeddings is None else cached_embeddings[indices]
            embeddings = embeddings.view(5, 16, -1)
            torch.cdist(embeddings[:, 1:].flatten(0, 1), embeddings[:, 0]).argmin(1)

    return {"seconds": time_call(evaluate_episodes, end_to_end=True)}


def benchmark_refilled(npz_path, teacher_mode, epoch_count):
    """Runs ReFilled on `npz_path` for `epoch_count` epochs. `teacher_mode` is "once" or "every step"."""
    train_arrays = np.load(npz_path)
    images = copy_to_device(train_arrays["images"])
    labels = copy_to_device(train_arrays["labels"]).long()
    padded_images = functional.pad(images, (0, 0, 4, 4, 4, 4))
    teacher, student = (
        networks.create_wide_resnet(*architecture, 100).to(DEVICE, memory_format=torch.channels_last)
        for architecture in ((40, 2), (16, 1))
    )
    embed_with_teacher = torch.no_grad()(lambda batch: teacher.eval()(batch)[1])
    cached_embeddings = (
        torch.cat([embed_with_teacher(4 * convert_to_float_batch(batch) - 2) for batch in images.split(256)])
        if teacher_mode == "once"
        else None
    )
    for stage in (1, 2):
        optimizer = create_sgd(student)
        for epoch in range(int(epoch_count) // 2):
            for indices in torch.randperm(len(labels), device=DEVICE).split(256):
                batch = 4 * convert_to_float_batch(networks.augment_images(padded_images[indices])) - 2
                batch_labels = labels[indices]
                teacher_embeddings = (
                    embed_with_teacher(batch) if cached_embeddings is None else cached_embeddings[indices]
                )
                logits, embedding = student(batch)
                if stage == 1:
                    loss = 500 * compute_triplet_loss(embedding, teacher_embeddings, batch_labels)
                else:
                    centres_weight = 10 * np.exp(-20 * epoch / int(epoch_count))
                    centres_loss = compute_nearest_centres_loss(logits, teacher_embeddings, batch_labels)
                    loss = functional.cross_entropy(logits, batch_labels) + centres_weight * centres_loss
                apply_optimizer_step(optimizer, loss)


def benchmark_dafl(teacher_directory, npz_path, step_count, seed):
    """Runs DAFL for `step_count` steps with kd_jax's teacher, student and generator, and returns the test accuracy.

    The learning rate and entropy weight were tuned on validation images. The paper's weight, 2.17, scores lower.
    """
    torch.manual_seed(int(seed))
    teacher = networks.load_small_net(Path(teacher_directory))
    student = networks.create_small_net(8, 10).to(DEVICE, memory_format=torch.channels_last)
    layers = [nn.Linear(64, 32 * 49), nn.Unflatten(1, (32, 7, 7)), nn.BatchNorm2d(32), nn.LeakyReLU(0.2, True)]
    for width in (16, 8):
        layers += [
            nn.Upsample(scale_factor=2),
            networks.create_conv(2 * width, width),
            nn.BatchNorm2d(width),
            nn.LeakyReLU(0.2, True),
        ]
    generator = nn.Sequential(*layers, networks.create_conv(8, 1), nn.Tanh(), nn.BatchNorm2d(1, affine=False))
    generator = generator.to(DEVICE, memory_format=torch.channels_last)
    preprocessing = json.loads(Path(teacher_directory, "model.json").read_text())["preprocessing"]
    (pixel_mean,), (pixel_std,) = preprocessing["mean"], preprocessing["std"]
    optimizer = torch.optim.Adam(
        [{"params": generator.parameters(), "lr": 0.2}, {"params": student.parameters(), "lr": 0.01}], fused=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, [lambda _: 1, lambda step_index: (1 + np.cos(np.pi * step_index / int(step_count))) / 2]
    )
    for _ in range(int(step_count)):
        images = generator(torch.randn(64, 64, device=DEVICE))
        logits, embedding = teacher(pixel_mean + pixel_std * images)
        mean_probabilities = logits.softmax(1).mean(0)
        generator_loss = (
            functional.cross_entropy(logits, logits.argmax(1))
            + 300 * (mean_probabilities * mean_probabilities.log()).sum()
            - 0.1 * embedding.abs().mean()
        )
        distillation_loss = functional.kl_div(
            student(images.detach())[0].log_softmax(1), logits.detach().softmax(1), reduction="batchmean"
        )
        apply_optimizer_step(optimizer, generator_loss + distillation_loss)
        schedule.step()
    test_arrays = np.load(npz_path)
    with torch.inference_mode():
        images = (convert_to_float_batch(test_arrays["images"]) - pixel_mean) / pixel_std
        predictions = torch.cat([student.eval()(batch)[0].argmax(1) for batch in images.split(INFERENCE_BATCH_SIZE)])
    return {"accuracy": float(np.mean(predictions.cpu().numpy() == test_arrays["labels"]))}


@torch.inference_mode()
def benchmark_routing(run_directory, npz_path):
    """Loads kd_jax's gate and experts, and runs every expert on every image."""
    model_directory, test_arrays = Path(run_directory) / "model", dict(np.load(npz_path))
    metadata = json.loads((model_directory / "model.json").read_text())
    gate = networks.load_small_net(model_directory / "gate")

    def load_weighted_experts(domain):
        directory, total_weight = model_directory / "experts" / domain["name"], sum(domain["weights"])
        return [
            (weight / total_weight, networks.load_small_net(directory / str(index)))
            for index, weight in enumerate(domain["weights"])
        ]

    experts_by_domain = list(map(load_weighted_experts, metadata["domains"]))

    def route_batch(images):
        expert_probabilities = [
            sum(weight * expert(images)[0].softmax(1) for weight, expert in experts) for experts in experts_by_domain
        ]
        gate_probabilities = (
            gate(images)[0].softmax(1).split([probabilities.shape[1] for probabilities in expert_probabilities], 1)
        )
        confidence, labels = (
            torch.stack(columns, 1)
            for columns in zip(*(probabilities.max(1) for probabilities in expert_probabilities))
        )
        prior = torch.stack([probabilities.sum(1) for probabilities in gate_probabilities], 1)
        label_columns = [
            probabilities.gather(1, labels[:, index, None]) for index, probabilities in enumerate(gate_probabilities)
        ]
        label_probability = torch.cat(label_columns, 1) / prior
        scores = prior * (confidence * label_probability) ** (metadata["expert_power"] / 2)
        domain_indices = scores.argmax(1, keepdim=True)
        return torch.cat([domain_indices, labels.gather(1, domain_indices)], 1)

    def route_test_images():
        batches = convert_to_float_batch(test_arrays["images"]).split(INFERENCE_BATCH_SIZE)
        return torch.cat(list(map(route_batch, batches))).cpu().numpy()

    accuracy = float(
        np.mean((route_test_images() == np.stack([test_arrays["domains"], test_arrays["labels"]], 1)).all(1))
    )
    return {"seconds": time_call(route_test_images, end_to_end=True), "accuracy": accuracy}


JOBS = {
    "loss": benchmark_loss,
    "step": benchmark_step,
    "maml": benchmark_maml,
    "episodes": benchmark_episodes,
    "refilled": benchmark_refilled,
    "dafl": benchmark_dafl,
    "routing": benchmark_routing,
}

if __name__ == "__main__":
    torch.manual_seed(0)
    # As JAX does on a GPU: autotune the convolution kernels, and multiply float32 matrices in TF32.
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    timing.run_requested_job(JOBS)
