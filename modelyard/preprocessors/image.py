"""An image in any form, to the `pixel_values` that its checkpoint was trained on."""

import contextlib
import functools
import io
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from modelyard.config.image_settings import FILES, ImageSettings, read_image_settings
from modelyard.errors import ConfigError, InputError, warn
from modelyard.graphs.graph import Array
from modelyard.hub import Repository
from modelyard.models.backends.pytorch.library import blamed, load_image_processor
from modelyard.preprocessors.base import Preprocessor
from modelyard.registry import known_keys

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80_000_000
MAX_ASPECT_RATIO = 200  # a thinner image grows to gigabytes when its short side is scaled up

# Pillow knows others, but it runs Ghostscript for EPS, and decodes icons before their size can be checked.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "HEIF")
_ORIENTATION = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


class ImagePreprocessor(Preprocessor):
    """Gives `pixel_values`, [1, 3, height, width].

    An image of more than `max_pixels` is refused before it is decoded. Transparent parts are laid over the colour
    `background`. Without one, the alpha channel is dropped, as in transformers.
    """

    @known_keys
    def __init__(
        self,
        model_dir: str | os.PathLike[str] | None = None,
        max_pixels: int = MAX_PIXELS,
        background: str | None = None,
    ) -> None:
        from PIL import ImageColor

        if model_dir is None:
            raise ConfigError(f"{type(self).__name__} needs a model, whose settings it reads.")
        if type(max_pixels) is not int or max_pixels < 1:
            raise ConfigError(f"max_pixels is a whole number above 0, not {max_pixels!r}.")
        try:
            self.background = None if background is None else ImageColor.getrgb(str(background))[:3]
        except ValueError:
            raise ConfigError(f"background is a colour such as 'white' or '#808080', not {background!r}.") from None
        super().__init__(model_dir)
        self.max_pixels = max_pixels
        self._pixels: Callable[[Image], Array]
        if settings := read_image_settings(Path(model_dir)):
            self._pixels = functools.partial(_pixels, settings, _levels(settings))
        else:
            purpose = f"{model_dir} has an image processor that only transformers implements. Running it"
            self._pixels = functools.partial(_pixels_by_transformers, load_image_processor(Path(model_dir), purpose))

    @classmethod
    def files(cls, repository: Repository) -> Iterable[str]:
        return FILES

    def __call__(self, data: Any) -> dict[str, Array]:
        return {"pixel_values": self._pixels(self.open(data))}

    def open(self, data: Any) -> "Image":
        """The image upright and in 8-bit RGB, at its own size. The caller's image is never changed."""
        from PIL import Image

        name = os.fsdecode(data) if isinstance(data, str | os.PathLike) else "the image"
        with _reading(name), _undecoded(data) as image:
            self._check_size(name, *image.size)
            if image is not data and image.format != "MPO" and getattr(image, "is_animated", False):
                warn("An image file has several frames or pages. Only the first is read.")
            image.load()  # a TIFF turns itself here, and drops its tag
            turn = _TURNS.get(image.getexif().get(_ORIENTATION, 1))
            rgb = self._rgb(_in_eight_bits(image))
            return rgb.transpose(Image.Transpose[turn]) if turn else rgb

    def _check_size(self, name: str, width: int, height: int) -> None:
        found = f"Cannot use {name}: it is {width:,} by {height:,} pixels"
        if not width * height:
            raise InputError(f"{found}, and so is empty.")
        if width * height > self.max_pixels:
            raise InputError(f"{found}, and the limit (max_pixels) is {self.max_pixels:,} in all. Scale it down.")
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise InputError(f"{found}, and one side may be at most {MAX_ASPECT_RATIO} times the other. Crop it.")

    def _rgb(self, image: "Image") -> "Image":
        from PIL import Image

        if image.has_transparency_data:
            image = image.convert("RGBA")
            if self.background:
                image = Image.alpha_composite(Image.new("RGBA", image.size, self.background), image)
        return image if image.mode == "RGB" else image.convert("RGB")


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except (InputError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise InputError(f"Cannot read {name}: it is damaged, or not one of {', '.join(_formats())}.") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InputError(f"Cannot use {name}: it has too many pixels. Scale it down. {error}") from None
    except Exception as error:  # on a damaged file, Pillow's readers raise errors of many types
        if isinstance(error, OSError) and error.strerror and ("://" in name or name.startswith("data:")):
            raise InputError(f"{name[:200]} is a URL, which is never fetched. Pass the image's bytes.") from None
        raise InputError(f"Cannot read {name[:500]}: {getattr(error, 'strerror', None) or error}.") from error


@contextlib.contextmanager
def _undecoded(data: Any) -> Iterator["Image"]:
    """Of a file, only the header has been read."""
    from PIL import Image

    if isinstance(data, Image.Image):
        yield data
    elif isinstance(data, str | os.PathLike):
        with Path(data).open("rb") as file:
            yield Image.open(file, formats=_formats())
    elif hasattr(data, "seekable") and data.seekable() and not isinstance(data, io.TextIOBase):
        yield Image.open(data, formats=_formats())  # from its start, wherever it stands
    elif isinstance(content := data.read() if hasattr(data, "read") else data, bytes | bytearray | memoryview):
        yield Image.open(io.BytesIO(content), formats=_formats())
    elif hasattr(data, "__array__"):
        yield Image.fromarray(_checked_array(np.asarray(data)))
    else:
        raise InputError(
            f"An image is a path, bytes, a binary file, a PIL image or an RGB array; not {type(data).__name__}."
        )


@functools.cache
def _formats() -> tuple[str, ...]:
    from PIL import Image

    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def _checked_array(array: Array) -> Array:
    if array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)) or not array.size:
        raise InputError(f"An image array is [height, width, 3], or has 1 or 4 channels. This is {list(array.shape)}.")
    if array.dtype.kind == "u" and array.itemsize == 2:
        array = array >> 8
    if array.dtype.kind not in "iu":
        raise InputError(f"An image array holds whole numbers from 0 to 255, not {array.dtype}. Convert it to uint8.")
    if array.dtype != np.uint8 and not 0 <= array.min() <= array.max() <= 255:
        raise InputError(f"An image array holds numbers from 0 to 255, not from {array.min()} to {array.max()}.")
    return (array[..., 0] if array.shape[2:] == (1,) else array).astype(np.uint8, copy=False)


def _in_eight_bits(image: "Image") -> "Image":
    """Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    from PIL import Image

    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise InputError("The image has 32-bit or signed samples, whose range is unknown. Scale it to 8 or 16 bits.")
    return image


def _levels(settings: ImageSettings) -> Array:
    """What each channel's 256 values become."""
    levels = np.tile(np.arange(256) * (settings.rescale_factor if settings.do_rescale else 1), (3, 1))
    mean, std = np.array([settings.image_mean, settings.image_std], np.float32)[..., None]
    return (levels.astype(np.float32) - mean) / std if settings.do_normalize else levels.astype(np.float32)


def _pixels(settings: ImageSettings, levels: Array, image: "Image") -> Array:
    image = image.resize(settings.resized(image.height, image.width)[::-1], settings.resample)
    for height, width in settings.crops:
        top, left = (image.height - height) // 2, (image.width - width) // 2
        image = image.crop((left, top, left + width, top + height))  # what lies outside is black
    return np.stack([table.take(np.asarray(band)) for table, band in zip(levels, image.split(), strict=True)])[None]


def _pixels_by_transformers(processor: Any, image: "Image") -> Array:
    with blamed(f"{type(processor).__name__} failed"):
        return np.asarray(processor(images=image)["pixel_values"], np.float32)
