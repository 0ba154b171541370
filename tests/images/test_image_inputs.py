import io
import json
import struct
import zlib

import numpy as np
import pytest
import transformers
from PIL import Image, ImageFile, ImageOps

from modelyard.errors import ConfigError, InputError, ModelError, ModelyardWarning
from modelyard.preprocessors import ImagePreprocessor
from tests.images.pictures import encoded, picture

VIT, BIT, CLIP, CONVNEXT = (
    {"image_processor_type": f"{kind}ImageProcessor"} for kind in ("ViT", "Bit", "CLIP", "ConvNext")
)
RGB = np.asarray(picture())
GREY = RGB[..., [0, 0, 0]]


@pytest.fixture
def make(tmp_path):
    def make(settings=VIT, **keys):
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
        return ImagePreprocessor(tmp_path, **keys)

    return make


@pytest.mark.parametrize(
    "settings",
    [
        VIT,
        VIT | {"size": [20, 31], "resample": 0, "image_mean": 0.2, "crop_pct": 0.5},
        VIT | {"size": {"shortest_edge": 33}, "do_normalize": False},
        VIT | {"do_resize": False, "do_rescale": False},
        {"feature_extractor_type": "ViTFeatureExtractor", "size": 48, "rescale_factor": 0.01},
        BIT,
        BIT | {"size": 20, "crop_size": {"height": 33, "width": 41}},
        BIT | {"size": 20, "do_center_crop": False, "resample": 1},
        CLIP,
        CONVNEXT,
        CONVNEXT | {"size": 224},
        CONVNEXT | {"size": {"shortest_edge": 45}, "crop_pct": 0.95},
    ],
    ids=str,
)
def test_pixel_values_equal_transformers(make, tmp_path, settings):
    ours, theirs = make(settings), transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    for image in (picture(301, 200), picture(97, 411), picture(3, 2)):
        found = ours(image)["pixel_values"]
        assert found.dtype == np.float32
        np.testing.assert_array_equal(found, theirs(image)["pixel_values"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (VIT | {"do_pad": True}, "do_pad"),
        (VIT | {"size": {"shortest_edge": 800, "longest_edge": 1333}}, "longest_edge"),
        (VIT | {"size": 100_000}, "size"),
        (VIT | {"image_std": [1, 0, 1]}, "image_std"),
        (VIT | {"do_center_crop": True}, "crop_size"),
        (CONVNEXT | {"size": [8, 8]}, "shortest_edge"),
        ({}, "has no preprocessor_config"),
    ],
)
def test_unsupported_settings_are_refused(make, settings, message):
    with pytest.raises(ModelError, match=message):
        make(settings)


@pytest.mark.parametrize("keys", [{"max_pixels": 0}, {"max_pixels": "many"}, {"background": "plaid"}])
def test_wrong_keys_are_refused(make, keys):
    with pytest.raises(ConfigError, match=next(iter(keys))):
        make(**keys)


def test_every_form_gives_the_same_pixels(make, tmp_path):
    (path := tmp_path / "no suffix").write_bytes(content := encoded(picture()))
    files = [encoded(picture(), kind) for kind in ("BMP", "TIFF", "PPM")] + [encoded(picture(), "WEBP", lossless=True)]
    arrays = [RGB, RGB.astype(np.int64), RGB.astype(np.uint16) * 257, np.asfortranarray(RGB)]
    step = make()
    with path.open("rb") as file:
        for form in [path, str(path), content, memoryview(content), file, picture(), *files, *arrays]:
            np.testing.assert_array_equal(step.open(form), RGB)


@pytest.mark.parametrize("orientation", range(1, 10))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_exif_turns_an_image_once(make, kind, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    content = encoded(picture(), kind, exif=exif)
    expected, given = ImageOps.exif_transpose(Image.open(io.BytesIO(content))), Image.open(io.BytesIO(content))
    assert expected.size == ((50, 70) if 5 <= orientation <= 8 else (70, 50))
    for form in (content, given, given):
        np.testing.assert_array_equal(make().open(form), expected)


def test_every_mode_becomes_rgb(make):
    grey, deep, palette = Image.fromarray(RGB[..., 0]), RGB[..., 0].astype(np.uint16) * 257, picture().quantize()
    colours = np.reshape(palette.getpalette(), (-1, 3))[np.asarray(palette)]
    for form, expected in [
        (encoded(grey), GREY),
        (encoded(grey.convert("LA")), GREY),
        (RGB[..., :1], GREY),
        (encoded(Image.fromarray(RGB[..., 0] > 99)), (GREY > 99) * 255),
        (encoded(palette, "GIF"), colours),
        (encoded(palette, transparency=bytes(range(256))), colours),
        (encoded(picture().convert("CMYK"), "TIFF"), RGB),
        *((encoded(Image.fromarray(deep), kind), GREY) for kind in ("PNG", "TIFF", "PPM")),
        (encoded(Image.fromarray(deep.astype(">u2")), "TIFF"), GREY),
    ]:
        np.testing.assert_array_equal(make().open(form), expected)
    np.testing.assert_allclose(make().open(encoded(picture().convert("CMYK"), "JPEG", quality=100)), RGB * 1.0, atol=4)


def test_alpha_is_dropped_unless_there_is_a_background(make):
    opaque = RGB[..., :1] > 99
    content = encoded(Image.fromarray(np.dstack([RGB, opaque * np.uint8(255)])))
    np.testing.assert_array_equal(make().open(content), RGB)
    np.testing.assert_array_equal(make(background="white").open(content), np.where(opaque, RGB, 255))


def test_later_frames_are_not_dropped_in_silence(make):
    with pytest.warns(ModelyardWarning, match="Only the first"):
        first = make().open(encoded(picture(), "TIFF", save_all=True, append_images=[picture(seed=1)]))
    np.testing.assert_array_equal(first, RGB)


def claiming(width, height):
    content = encoded(picture())
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize(
    ("size", "keys", "message"),
    [
        ((9_000, 9_000), {}, "80,000,000"),
        ((60_000, 60_000), {}, "too many pixels"),
        ((1, 70_000), {}, "200 times"),
        ((70, 50), {"max_pixels": 3_499}, "3,499"),
    ],
)
def test_size_is_refused_before_decoding(make, monkeypatch, size, keys, message):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("It was decoded."))
    with pytest.raises(InputError, match=message):
        make(**keys)(claiming(*size))


def test_bad_inputs_are_explained(make, tmp_path):
    for form, message in [
        (b"", "not one of JPEG"),
        (encoded(picture(), "EPS"), "not one of JPEG"),
        (encoded(picture(), "JPEG")[:-200], "truncated"),
        (encoded(picture().convert("F"), "TIFF"), "32-bit"),
        (tmp_path / "absent.png", "absent.png: No such file"),
        (tmp_path, "Cannot read"),
        ("a\0b", "null byte"),
        ("https://example.invalid/cat.png", "never fetched"),
        (RGB / 255, "float64"),
        (RGB.astype(int) - 300, "from 0 to 255"),
        (RGB.transpose(2, 0, 1), r"\[3, 50, 70\]"),
        (Image.new("RGB", (0, 4)), "empty"),
        (io.StringIO("text"), "not StringIO"),
        (None, "not NoneType"),
    ]:
        with pytest.raises(InputError, match=message):
            make()(form)
