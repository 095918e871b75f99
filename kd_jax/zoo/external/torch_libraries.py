"""The timm and transformers models that no Flax importer supports, computed by those libraries."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from kd_jax.errors import UserError, format_name_list, import_extra
from kd_jax.files import read_json
from kd_jax.zoo import hub
from kd_jax.zoo.external.torch_module import TorchForward, call_with_embedding, create_torch_runtime
from kd_jax.zoo.importers.checkpoint import PYTORCH_FILENAME, SAFETENSORS_FILENAME, Checkpoint
from kd_jax.zoo.importers.weights_file import load_arrays
from kd_jax.zoo.model import Model
from kd_jax.zoo.preprocessing import Preprocessing
from kd_jax.zoo.serialization import translate_load_errors
from kd_jax.zoo.source_metadata import SourceMetadata

_SHARD_INDEX_FILENAME = f"{SAFETENSORS_FILENAME}.index.json"
_RESIZE_RULE_BY_CROP_MODE = {"center": "crop", "squash": "stretch", "border": "pad"}
# From this input size on, the image processors of transformers ignore `crop_pct` and stretch the image.
_MIN_UNCROPPED_SIZE = 384


def _download_weights(source: str | Path) -> Path:
    """Returns the local directory of a repository, after downloading its weights if it is on the hub."""
    for filename in (SAFETENSORS_FILENAME, _SHARD_INDEX_FILENAME, PYTORCH_FILENAME):
        if path := hub.find_file(source, filename):
            shard_names = set(read_json(path)["weight_map"].values()) if filename == _SHARD_INDEX_FILENAME else ()
            for required_filename in ("config.json", *shard_names):
                hub.find_file(source, required_filename)
            return path.parent
    raise UserError(f"Cannot import {source}: it has neither {SAFETENSORS_FILENAME} nor {PYTORCH_FILENAME}.")


def _make_names_unique(class_names: Sequence[str]) -> tuple[str, ...]:
    """Appends its index to each repeated name, such as ImageNet's two classes "crane"."""
    name_counts = Counter(class_names)
    return tuple(
        f"{class_name}_{index}" if name_counts[class_name] > 1 else str(class_name)
        for index, class_name in enumerate(class_names)
    )


def _create_model(
    source: str | Path,
    module: Any,
    forward_fn: TorchForward,
    preprocessing: Preprocessing,
    class_names: Sequence[str],
    metadata: SourceMetadata,
    settings: Any,
) -> Model:
    preprocessing = metadata.update_preprocessing(preprocessing)
    runtime = create_torch_runtime(str(source), module, forward_fn, preprocessing.input_shape, settings=settings)
    return runtime.create_model(preprocessing, _make_names_unique(class_names))


def _call_timm_model(module: Any, x: Any) -> tuple[Any, Any]:
    features = module.forward_features(x)
    embedding = module.forward_head(features, pre_logits=True)
    return module.forward_head(features) if module.num_classes else embedding[:, :0], embedding


def _create_timm_model(source: str | Path, module: Any, config: dict[str, Any], metadata: SourceMetadata) -> Model:
    """Wraps a timm network. `config` is its repository's config.json, or the arguments with which it was built."""
    pretrained_config = module.pretrained_cfg
    channels, height, width = pretrained_config["input_size"]
    preprocessing = Preprocessing.from_center_crop(
        (height, width, channels),
        min(pretrained_config.get("crop_pct") or 1.0, 1.0),
        pretrained_config["mean"],
        pretrained_config["std"],
        _RESIZE_RULE_BY_CROP_MODE[pretrained_config.get("crop_mode") or "center"],
    )
    class_names = (
        (config.get("label_names") or pretrained_config.get("label_names") or ()) if module.num_classes else ()
    )
    if isinstance(class_names, dict):
        class_names = [class_names.get(str(index), f"unnamed_{index}") for index in range(module.num_classes)]
    if len(class_names) not in (0, module.num_classes):
        raise ValueError(f"label_names has {len(class_names)} entries, but num_classes={module.num_classes}")
    return _create_model(source, module, _call_timm_model, preprocessing, class_names, metadata, config)


def open_timm_weights_file(path: str | Path, architecture: str, metadata: SourceMetadata) -> Model:
    """Returns timm's network `architecture` with the weights in `path`. The head's shape gives the class count."""
    timm, torch = import_extra("timm", "torch"), import_extra("torch", "torch")
    if not timm.is_model(architecture):
        raise UserError(f"architecture={architecture!r} is not a timm model either.")
    with translate_load_errors(path, f"timm cannot load {path} as {architecture}"):
        state_dict = {
            array_name: torch.tensor(array) for array_name, array in load_arrays(Path(path).expanduser()).items()
        }
        head_names = np.atleast_1d(timm.models.get_pretrained_cfg(architecture).classifier)
        class_count = len(state_dict.get(f"{head_names[0]}.weight", ()))
        module = timm.create_model(architecture, num_classes=class_count)
        module.load_state_dict(state_dict)
        return _create_timm_model(path, module, {"architecture": architecture}, metadata)


def _measure_preprocessing(processor: Any) -> tuple[Preprocessing, bool]:
    """Returns the preprocessing of a transformers image processor, and whether it converts RGB to BGR.

    The processors' options differ between families, so the normalization is measured on images of one color.
    """
    images = [Image.new("RGB", (256, 256), color) for color in ("black", "white", "red")]
    pixel_values = np.asarray(processor(images=images, return_tensors="pt")["pixel_values"], np.float64)
    _, channels, height, width = pixel_values.shape
    black_pixel, white_pixel, red_pixel = pixel_values[:, :, height // 2, width // 2]
    is_bgr = not np.isclose(red_pixel[0], white_pixel[0], atol=1e-4)
    channel_order = slice(None, None, -1 if is_bgr else 1)
    gain = white_pixel - black_pixel
    mean, std = (tuple(statistic[channel_order].round(6).tolist()) for statistic in (-black_pixel / gain, 1 / gain))
    shortest_edge = processor.size.get("shortest_edge")
    crop_fraction = getattr(processor, "crop_pct", None)
    if crop_fraction and shortest_edge:
        crop, resize = (crop_fraction, "crop") if shortest_edge < _MIN_UNCROPPED_SIZE else (1.0, "stretch")
    else:
        crop = min(height / (shortest_edge or processor.size.get("height") or height), 1.0)
        resize = "crop" if shortest_edge else "stretch"
    return Preprocessing.from_center_crop((height, width, channels), crop, mean, std, resize), is_bgr


def _open_transformers_repository(source: str | Path, config: dict[str, Any], metadata: SourceMetadata) -> Model:
    transformers = import_extra("transformers", "torch")
    if hub.find_file(source, "preprocessor_config.json") is None:
        raise UserError(f"Cannot import {source}: it has no preprocessor_config.json, so it is not an image model.")
    directory, loading_options = _download_weights(source), {"local_files_only": True, "trust_remote_code": False}
    has_head = any("ForImageClassification" in architecture for architecture in config.get("architectures") or ())
    model_class = transformers.AutoModelForImageClassification if has_head else transformers.AutoModel
    module, loading_report = model_class.from_pretrained(
        directory, dtype="float32", weights_only=True, output_loading_info=True, **loading_options
    )
    # transformers initializes missing weights randomly. Many backbones are published without their optional pooler.
    missing_array_names = sorted(loading_report["missing_keys"])
    if missing_required_names := [
        array_name for array_name in missing_array_names if has_head or "pooler." not in array_name
    ]:
        raise UserError(
            f"Cannot import {source}: its weights lack the arrays {format_name_list(missing_required_names, 4)}."
        )
    has_pooler = not missing_array_names
    preprocessing, is_bgr = _measure_preprocessing(
        transformers.AutoImageProcessor.from_pretrained(directory, **loading_options)
    )

    def call_transformers_model(module: Any, x: Any) -> tuple[Any, Any]:
        x = x.flip(1) if is_bgr else x
        if has_head:
            return call_with_embedding(module, x)
        outputs = module(pixel_values=x)
        embedding = outputs.get("pooler_output") if has_pooler else None
        if embedding is None:
            features = outputs["last_hidden_state"]
            embedding = features.mean((2, 3) if features.ndim == 4 else 1)
        return embedding.flatten(1)[:, :0], embedding

    class_names = [class_name for _, class_name in sorted(module.config.id2label.items())] if has_head else []
    class_names = [] if class_names[:1] == ["LABEL_0"] else class_names
    module = module if has_head else getattr(module, "vision_model", module)
    return _create_model(source, module, call_transformers_model, preprocessing, class_names, metadata, config)


def open_torch_repository(source: str | Path, metadata: SourceMetadata) -> Model:
    """Returns the model that timm or transformers computes on the CPU. No code from the repository is executed.

    Args:
        source: A hub name, or a directory with a repository's files.
        metadata: Overrides for the preprocessing.
    """
    config = Checkpoint(source).config
    if "pretrained_cfg" not in config:
        with translate_load_errors(source, f"transformers cannot load {source}"):
            return _open_transformers_repository(source, config, metadata)
    timm = import_extra("timm", "torch")
    with translate_load_errors(source, f"timm cannot load {source}"):
        module = timm.create_model(f"local-dir:{_download_weights(source)}", pretrained=True)
        return _create_timm_model(source, module, config, metadata)
