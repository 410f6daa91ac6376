"""Models from timm and transformers in our terms: their parameter names, configs and classes.

A hub model's weights do not say all that is needed to run them. Its config.json does, and whatever
in it probdet cannot reproduce is refused.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from probdet.errors import InputError
from probdet.structures import Classes
from probdet.structures.coco_classes import COCO_CLASSES

State = dict[str, Tensor]
Settings = dict[str, Any]  # values for config keys such as "MODEL.DETR.NHEADS"
_Rename = tuple[str, str | Callable[[re.Match[str]], str]]

_TIMM_RESNET_RENAMES: Sequence[_Rename] = (
    (r"^conv1\.", "stem.conv1."),
    (r"^bn1\.", "stem.conv1.norm."),
    (r"^layer(\d)\.", lambda match: f"res{int(match[1]) + 1}."),
    (r"\.bn(\d)\.", r".conv\1.norm."),
    (r"\.downsample\.0\.", ".shortcut."),
    (r"\.downsample\.1\.", ".shortcut.norm."),
)
_TRANSFORMERS_RESNET_RENAMES: Sequence[_Rename] = (
    (r"^embedder\.embedder\.", "stem.conv1."),
    (r"^encoder\.stages\.(\d)\.layers\.", lambda match: f"res{int(match[1]) + 2}."),
    (r"\.layer\.(\d)\.", lambda match: f".conv{int(match[1]) + 1}."),
    (r"\.convolution\.", "."),
    (r"\.normalization\.", ".norm."),
)
# Version 5 of transformers has other names than version 4, and may save either.
_DETR_BACKBONE = re.compile(r"^model\.backbone\.(conv_encoder\.)?model\.")
_DETR_RENAMES: Sequence[_Rename] = (
    (r"^model\.(backbone\.)?", ""),
    (r"\.o_proj\.", ".out_proj."),
    (r"\.mlp\.fc", ".fc"),
    (r"^class_labels_classifier\.", "classifier."),
    (r"^bbox_predictor\.layers\.(\d)", lambda match: f"box_predictor.{3 * int(match[1])}"),
)
# Each key's name in config.json, and the value that transformers assumes where it is left out.
_DETR_SIZES = {
    "MODEL.DETR.HIDDEN_DIM": ("d_model", 256),
    "MODEL.DETR.NHEADS": ("encoder_attention_heads", 8),
    "MODEL.DETR.DIM_FEEDFORWARD": ("encoder_ffn_dim", 2048),
    "MODEL.DETR.ENC_LAYERS": ("encoder_layers", 6),
    "MODEL.DETR.DEC_LAYERS": ("decoder_layers", 6),
    "MODEL.DETR.NUM_QUERIES": ("num_queries", 100),
}
_PLAIN_RESNET = re.compile(r"(timm/)?(tv_)?resnet(18|34|50|101|152)(\..*)?")
_STAGE_DEPTHS = {
    "basic": ([2, 2, 2, 2], [3, 4, 6, 3]),
    "bottleneck": ([3, 4, 6, 3], [3, 4, 23, 3], [3, 8, 36, 3]),
}
_COCO_LABELS = 91  # one for each id from 0 to 90, used or not
_UNUSED_LABEL = "N/A"


def is_timm_resnet(state: State) -> bool:
    """Return whether the parameters are named as in timm's and torchvision's ResNets."""
    return "conv1.weight" in state and "layer4.0.conv1.weight" in state


def is_hub_detr(state: State) -> bool:
    """Return whether the parameters are named as in transformers' `DetrForObjectDetection`."""
    return {"class_labels_classifier.bias", "model.query_position_embeddings.weight"} <= set(state)


def convert_resnet(state: State) -> State:
    """Return a ResNet's weights named from its own root, such as `res2.0.conv1.weight`."""
    features = {key: value for key, value in state.items() if not key.startswith("fc.")}
    return _renamed(
        features, _TIMM_RESNET_RENAMES if "conv1.weight" in state else _TRANSFORMERS_RESNET_RENAMES
    )


def convert_detr(state: State, config: dict[str, Any], source: str) -> tuple[State, Classes | None]:
    """Convert the weights of transformers' DETR.

    Args:
        state: the weights under transformers' names.
        config: the contents of config.json, or nothing.
        source: the model's name, for messages.

    Returns:
        The weights under the names of `GaussianDETR`, and their classes if these have names.
        Labels that stand for no class are left out of the classifier.
    """
    backbone: State = {}
    rest: State = {}
    for key, value in state.items():
        part = backbone if _DETR_BACKBONE.match(key) else rest
        part[_DETR_BACKBONE.sub("", key)] = value
    converted = _renamed(rest, _DETR_RENAMES)
    converted |= {f"backbone.{key}": value for key, value in convert_resnet(backbone).items()}
    classes = _detr_classes(config, len(converted["classifier.bias"]) - 1, source)
    if classes is not None:
        for key in ("classifier.weight", "classifier.bias"):
            converted[key] = converted[key][[*classes.ids, -1]]
    return converted, classes


def _renamed(state: State, rules: Sequence[_Rename]) -> State:
    def rename(key: str) -> str:
        for pattern, replacement in rules:
            key = re.sub(pattern, replacement, key)
        return key

    return {rename(key): value for key, value in state.items()}


def _detr_classes(config: dict[str, Any], count: int, source: str) -> Classes | None:
    """Return the classes among `count` labels. A class's id is its row in the classifier."""
    id2label = config.get("id2label") or {}
    names: dict[Any, str] = {int(label): str(name) for label, name in id2label.items()}
    if names and sorted(names) != list(range(count)):
        raise InputError(
            f"{source} predicts {count} labels, but id2label in its config.json does not list "
            f"exactly 0 to {count - 1}. Use the config.json that was saved with these weights."
        )
    if all(name == f"LABEL_{label}" for label, name in names.items()):  # transformers' placeholders
        return COCO_CLASSES if count == _COCO_LABELS else None
    # COCO's unused ids have plausible names, such as "hat".
    if count == _COCO_LABELS and tuple(names[i] for i in COCO_CLASSES.ids) == COCO_CLASSES.names:
        return COCO_CLASSES
    ids = tuple(label for label in range(count) if names[label] != _UNUSED_LABEL)
    return Classes(ids, tuple(names[label] for label in ids))


def resnet_settings(state: State, config: dict[str, Any], source: str) -> Settings:
    """Return the input format and the ResNet shape that converted weights were trained with.

    Args:
        state: converted weights that include a ResNet.
        config: the contents of timm's config.json, or nothing.
        source: the model's name, for messages.
    """
    architecture = config.get("architecture", "resnet50")
    _require(bool(_PLAIN_RESNET.fullmatch(architecture)), source, f"the network {architecture!r}")
    blocks = sum(bool(re.search(r"res\d\.\d+\.conv1\.weight", key)) for key in state)
    bottleneck = any(key.endswith("res2.0.conv3.weight") for key in state)
    statistics = config.get("pretrained_cfg", {})
    return {
        **_normalisation(statistics.get("mean"), statistics.get("std")),
        "INPUT.FORMAT": "RGB",
        "MODEL.RESNETS.DEPTH": (3 if bottleneck else 2) * blocks + 2,
        "MODEL.RESNETS.RES2_OUT_CHANNELS": 256 if bottleneck else 64,
        "MODEL.RESNETS.STRIDE_IN_1X1": False,
    }


def _normalisation(
    mean: list[float] | None, std: list[float] | None, scale: float = 255
) -> Settings:
    """Return a mean and std of pixels divided by `scale`, by default ImageNet's, from 0 to 255."""
    return {
        "MODEL.PIXEL_MEAN": [round(float(scale * x), 6) for x in mean or (0.485, 0.456, 0.406)],
        "MODEL.PIXEL_STD": [round(float(scale * x), 6) for x in std or (0.229, 0.224, 0.225)],
    }


def detr_settings(
    state: State, config: dict[str, Any], preprocessor: dict[str, Any], source: str
) -> Settings:
    """Return the config values under which `GaussianDETR` computes what transformers' DETR does.

    Args:
        state: the converted weights.
        config: the contents of config.json. If there is none, only the ResNet is described.
        preprocessor: the contents of preprocessor_config.json, or nothing.
        source: the model's name, for messages.
    """
    settings = resnet_settings(state, {}, source) | _preprocessing(preprocessor)
    if not config:
        return settings
    for name, supported in (
        ("model_type", "detr"),
        ("activation_function", "relu"),
        ("num_channels", 3),
    ):
        _require(config.get(name, supported) == supported, source, f"{name} {config.get(name)!r}")
    for key, (name, default) in _DETR_SIZES.items():
        settings[key] = int(config.get(name, default))
    for name, default in (("attention_heads", 8), ("ffn_dim", 2048)):
        equal = config.get(f"encoder_{name}", default) == config.get(f"decoder_{name}", default)
        _require(equal, source, f"another decoder_{name} than encoder_{name}")
    positions = config.get("position_embedding_type", "sine")
    _require(positions in ("sine", "learned"), source, f"position_embedding_type {positions!r}")
    settings["MODEL.DETR.LEARNED_POSITIONS"] = positions == "learned"

    backbone = config.get("backbone_config") or {}
    if backbone.get("model_type", "timm_backbone") == "timm_backbone":
        settings |= _timm_backbone(config, settings["MODEL.RESNETS.DEPTH"], source)
    else:
        settings |= _transformers_backbone(backbone, source)
    return settings | {
        "MODEL.BACKBONE.NAME": "build_resnet_backbone",
        "MODEL.RESNETS.STEM_OUT_CHANNELS": 64,
        "MODEL.RESNETS.OUT_FEATURES": ["res5"],
        "MODEL.DETR.IN_FEATURE": "res5",
    }


def _preprocessing(preprocessor: dict[str, Any]) -> Settings:
    """Return the normalisation and the image size of transformers' image processor."""
    mean, std = preprocessor.get("image_mean"), preprocessor.get("image_std")
    if not preprocessor.get("do_normalize", True):
        mean, std = [0, 0, 0], [1, 1, 1]
    rescales = preprocessor.get("do_rescale", True)
    settings = _normalisation(
        mean, std, 1 / preprocessor.get("rescale_factor", 1 / 255) if rescales else 1
    )
    size = preprocessor.get("size") or {}
    if isinstance(size, int):  # as early versions of transformers saved it
        size = {"shortest_edge": size, "longest_edge": preprocessor.get("max_size")}
    for key, name in (("MIN_SIZE_TEST", "shortest_edge"), ("MAX_SIZE_TEST", "longest_edge")):
        if size.get(name):
            settings[f"INPUT.{key}"] = int(size[name])
    return settings


def _timm_backbone(config: dict[str, Any], depth: int, source: str) -> Settings:
    """Check a DETR's backbone from timm, and return its dilation."""
    backbone = config.get("backbone_config")
    if not backbone:  # version 4 of transformers describes it at the top level
        backbone = {"backbone": config.get("backbone"), **(config.get("backbone_kwargs") or {})}
        if config.get("dilation"):
            backbone.setdefault("output_stride", 16)
    name, stride = backbone.get("backbone") or "resnet50", backbone.get("output_stride") or 32
    _require(bool(_PLAIN_RESNET.fullmatch(name)), source, f"the backbone {name!r}")
    dilated = stride == 16 and depth >= 50  # Detectron2 dilates only bottleneck blocks
    _require(stride == 32 or dilated, source, f"dilation to a stride of {stride} in {name}")
    return {
        "MODEL.RESNETS.RES5_DILATION": 2 if dilated else 1,
        "MODEL.DETR.UNDILATED_FIRST_BLOCK": dilated,
    }


def _transformers_backbone(backbone: dict[str, Any], source: str) -> Settings:
    """Check a DETR's backbone from transformers itself, and return where its blocks stride."""
    kind = backbone.get("layer_type", "bottleneck")
    widths = [(256 if kind == "bottleneck" else 64) << stage for stage in range(4)]
    # For each field, the value that transformers assumes, and those that Detectron2 can build.
    supported: dict[str, tuple[Any, Sequence[Any]]] = {
        "model_type": ("resnet", ["resnet"]),
        "hidden_act": ("relu", ["relu"]),
        "downsample_in_first_stage": (False, [False]),
        "embedding_size": (64, [64]),
        "hidden_sizes": ([256, 512, 1024, 2048], [widths]),
        "depths": ([3, 4, 6, 3], _STAGE_DEPTHS.get(kind, ())),
    }
    for name, (default, choices) in supported.items():
        value = backbone.get(name, default)
        _require(value in choices, source, f"a backbone with {name} {value!r}")
    return {
        "MODEL.RESNETS.RES5_DILATION": 1,
        "MODEL.RESNETS.STRIDE_IN_1X1": bool(backbone.get("downsample_in_bottleneck")),
    }


def _require(supported: bool, source: str, feature: str) -> None:
    if not supported:
        raise InputError(
            f"{source} has {feature} in its config.json, which probdet cannot reproduce. It loads "
            "ResNet-18, 34, 50, 101 and 152, and the standard DETR on them. For another model, "
            "predict with its own library and give probdet the results."
        )
