"""What the pipelines that read images share."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelyard.graphs.graph import Array
from modelyard.models.backends.pytorch.library import load_image_processor
from modelyard.pipelines.base import Pipeline
from modelyard.pipelines.checks import Check
from modelyard.pipelines.reference import Reference
from modelyard.preprocessors import ImagePreprocessor
from modelyard.preprocessors.base import steps_of

_SAMPLES = ((640, 480, "JPEG"), (201, 333, "PNG"), (50, 50, "PNG"), (900, 250, "JPEG"))


class ImagePipeline(Pipeline):
    """A subclass's `postprocess` receives the model's outputs for one image, by name."""

    batch_size = 16
    default_preprocessor = ImagePreprocessor

    def forward(self, inputs: dict[str, Array]) -> list[dict[str, Array]]:
        outputs: list[dict[str, Array]] = self.model(inputs["pixel_values"])
        return outputs

    def reference_checks(self, reference: Reference) -> Iterator[Check]:
        inputs = [each.read() if hasattr(each, "read") else each for each in reference.files] or _sample_files()
        step: Any = steps_of(self.preprocessor)[-1]
        images, processor = list(map(step.open, inputs)), load_image_processor(Path(reference.folder), "Verifying")
        with reference.running():
            theirs = [processor(images=image)["pixel_values"][0].ravel() for image in images]
        yield reference.compare("pixel values", lambda: [step(each)["pixel_values"].ravel() for each in inputs], theirs)
        yield from self.result_checks(reference, inputs, images, processor)

    def result_checks(
        self, reference: Reference, inputs: list[Any], images: Sequence[Any], processor: Any
    ) -> Iterator[Check]:
        """Compare this pipeline on `inputs` with transformers on the same `images`, decoded, and its `processor`."""
        return iter(())


def _sample_files() -> list[bytes]:
    """Smooth fields of random colour, in several shapes."""
    from PIL import Image

    random, files = np.random.default_rng(0), []
    for width, height, kind in _SAMPLES:
        field = Image.fromarray(random.integers(256, size=(12, 12, 3), dtype=np.uint8))
        field.resize((width, height), Image.Resampling.BICUBIC).save(file := io.BytesIO(), kind)
        files.append(file.getvalue())
    return files
