"""JPEG files of a photograph's size and detail, made from a seed."""

from pathlib import Path

import numpy as np
from PIL import Image

WIDTH, HEIGHT, QUALITY = 1600, 1200, 90


def write(folder: Path, count: int) -> list[str]:
    paths = [str(folder / f"{seed}.jpg") for seed in range(count)]
    for seed, path in enumerate(paths):
        _picture(np.random.default_rng(seed)).save(path, quality=QUALITY)
    return paths


def _picture(random: np.random.Generator) -> Image.Image:
    """Noise at several scales, weaker at the finer ones. A flat picture would be too quick to decode."""
    pixels = np.full((HEIGHT, WIDTH, 3), 128, np.float32)
    for scale, strength in ((400, 0.6), (100, 0.35), (25, 0.2), (5, 0.15), (1, 0.05)):
        noise = Image.fromarray(random.integers(0, 256, (HEIGHT // scale, WIDTH // scale, 3), np.uint8))
        noise = noise if scale > 25 else noise.convert("L").convert("RGB")  # fine detail is mostly in brightness
        pixels += strength * (np.asarray(noise.resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC), np.float32) - 128)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
