"""Pictures, and tiny random checkpoints that read them."""

import io
import json

import numpy as np
import torch
import transformers
from PIL import Image

CLASSIFY, EMBED = "image-classification", "image-feature-extraction"

_PATCHES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
_SQUASH = {"image_processor_type": "ViTImageProcessor", "size": 32}
_CROP = {"image_processor_type": "BitImageProcessor", "size": 40, "crop_size": 32}
_CROP_PCT = {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 64, "crop_pct": 0.875}
_RESNET = {"embedding_size": 16, "hidden_sizes": [16, 32, 64], "depths": [2, 1, 2]}

KINDS = {
    "vit": ("vit", _PATCHES | {"image_size": 32, "intermediate_size": 48}, _SQUASH),
    "vit-oblong": (
        "vit",
        _PATCHES | {"image_size": [24, 43], "intermediate_size": 48, "qkv_bias": False, "hidden_act": "quick_gelu"},
        _SQUASH | {"size": {"height": 24, "width": 43}},
    ),
    "dinov2": ("dinov2", _PATCHES | {"image_size": 56}, _CROP),
    "dinov2-swiglu": (
        "dinov2",
        _PATCHES | {"image_size": 24, "use_swiglu_ffn": True},
        _CROP | {"crop_size": {"height": 35, "width": 48}},
    ),
    "resnet": ("resnet", _RESNET, _CROP_PCT),
    "resnet-early-stride": ("resnet", _RESNET | {"downsample_in_bottleneck": True, "hidden_act": "silu"}, _CROP_PCT),
    "resnet-basic": (
        "resnet",
        _RESNET | {"layer_type": "basic", "downsample_in_first_stage": True},
        _CROP | {"do_center_crop": False},
    ),
    "convnext": ("convnext", {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}, _CROP_PCT),
    "deit": (
        "deit",
        _PATCHES | {"image_size": 32, "intermediate_size": 48, "architectures": []},
        {"image_processor_type": "DeiTImageProcessor", "size": 36, "crop_size": 32},
    ),
}


def save_image_model(folder, kind, head=True, **settings):
    model_type, usual, processor = KINDS[kind]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **{"num_labels": 7, **usual, **settings})
    model = (transformers.AutoModelForImageClassification if head else transformers.AutoModel).from_config(config)
    for name, tensor in model.state_dict().items():  # as they start, biases and norms would hide mistakes
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 2)
        elif tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor) * 0.1)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def picture(width=70, height=50, seed=0):
    field = np.random.default_rng(seed).integers(256, size=(9, 9, 3), dtype=np.uint8)
    return Image.fromarray(field).resize((width, height))


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()
