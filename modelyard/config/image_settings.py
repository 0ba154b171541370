"""A checkpoint's `preprocessor_config.json`, as transformers' image processors read it."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, PositiveFloat, field_validator, model_validator

from modelyard.config.records import Record, check
from modelyard.errors import ModelError
from modelyard.files import read_settings

SETTINGS_NAME = "preprocessor_config.json"
PROCESSOR_NAME = "processor_config.json"  # where transformers 5 may save the same settings
FILES = (SETTINGS_NAME, PROCESSOR_NAME)

Size = tuple[int, int]
"""Height, then width."""

_Side = Annotated[int, Field(gt=0, le=4096)]
_UNCROPPED = 384  # from this size on, ConvNext's processor squashes the image and ignores crop_pct

_CLIP = {
    "size": {"shortest_edge": 224},
    "default_to_square": False,
    "resample": 3,
    "do_center_crop": True,
    "crop_size": 224,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "Bit": _CLIP,
    "CLIP": _CLIP,
    "ConvNext": {"size": {"shortest_edge": 384}, "default_to_square": False, "resample": 3, "crop_pct": 224 / 256},
    "ViT": {"size": {"height": 224, "width": 224}},
}
_USUAL_PROCESSORS = {"dinov2": "Bit", "resnet": "ConvNext", "vit": "ViT"}


class _Box(Record):
    height: _Side
    width: _Side


class _ShortSide(Record):
    shortest_edge: _Side


class ImageSettings(Record):
    """Resize, crop the centre, rescale and normalise."""

    model_config = ConfigDict(extra="ignore")

    do_resize: bool = True
    size: _Box | _ShortSide
    resample: Literal[0, 1, 2, 3, 4, 5] = 2  # Pillow's filters
    crop_pct: Annotated[float, Field(ge=0.25, le=4)] | None = None
    do_center_crop: bool = False
    crop_size: _Box | None = None
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool = True
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.5, 0.5, 0.5)
    do_pad: Literal[False] = False
    use_square_size: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _spell_out_sizes(cls, values: dict[str, Any]) -> dict[str, Any]:
        square = values.get("default_to_square", True)
        return values | {"size": _spelt_out(values["size"], square), "crop_size": _spelt_out(values.get("crop_size"))}

    @field_validator("image_mean", "image_std", mode="before")
    @classmethod
    def _for_each_channel(cls, value: Any) -> Any:
        return [value] * 3 if isinstance(value, int | float) else value

    @model_validator(mode="after")
    def _has_its_sizes(self) -> Self:
        if self.do_center_crop and not self.crop_size:
            raise ValueError("do_center_crop needs a crop_size")
        if self.do_resize and self.crop_pct and isinstance(self.size, _Box):
            raise ValueError("crop_pct needs a size with a shortest_edge")
        return self

    def resized(self, height: int, width: int) -> Size:
        if not self.do_resize:
            return height, width
        if isinstance(self.size, _Box):
            return self.size.height, self.size.width
        edge = self.size.shortest_edge
        if self.crop_pct and edge >= _UNCROPPED:
            return edge, edge
        edge = int(edge / (self.crop_pct or 1))
        return (int(edge * height / width), edge) if width <= height else (edge, int(edge * width / height))

    @property
    def crops(self) -> list[Size]:
        """What is cut from the centre after resizing, in order."""
        crops = []
        if self.do_resize and self.crop_pct and isinstance(self.size, _ShortSide):
            crops.append((self.size.shortest_edge, self.size.shortest_edge))
        if self.do_center_crop and self.crop_size:
            crops.append((self.crop_size.height, self.crop_size.width))
        return crops

    @property
    def final_size(self) -> Size | None:
        """None if it depends on the image."""
        if self.crops:
            return self.crops[-1]
        return (self.size.height, self.size.width) if self.do_resize and isinstance(self.size, _Box) else None


def read_image_settings(folder: Path) -> ImageSettings | None:
    """None if the checkpoint names a processor with other steps than these."""
    stated = read_settings(folder / PROCESSOR_NAME, optional=True).get("image_processor")
    stated = stated or read_settings(folder / SETTINGS_NAME, optional=True)
    if not stated or not isinstance(stated, dict):
        raise ModelError(f"{folder} has no {SETTINGS_NAME} that says how its images are resized and normalised.")
    if named := stated.get("image_processor_type") or stated.get("feature_extractor_type"):
        kind = re.sub("(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(named))
    else:
        kind = _USUAL_PROCESSORS.get(str(read_settings(folder / "config.json").get("model_type")), "")
    if kind not in _DEFAULTS:
        return None
    values = _DEFAULTS[kind] | {key: value for key, value in stated.items() if value is not None}
    if "crop_pct" not in _DEFAULTS[kind]:  # no other processor reads it
        values.pop("crop_pct", None)
    return check(ImageSettings, values, origin=f"{folder / SETTINGS_NAME} is not supported", error=ModelError)


def _spelt_out(size: Any, square: bool = True) -> Any:
    match size:
        case int():
            return {"height": size, "width": size} if square else {"shortest_edge": size}
        case [height, width]:
            return {"height": height, "width": width}
        case dict():
            return {key: value for key, value in size.items() if value is not None}
    return size
