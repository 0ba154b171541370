"""What a pipeline may ask of a model that reads images, whichever backend runs it."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from modelyard.config.image_settings import FILES
from modelyard.graphs.graph import Array
from modelyard.hub import Repository
from modelyard.models.protocols import Encoder, Row, check_finite
from modelyard.registry.tasks import has_head

is_classifier = has_head("ForImageClassification", "ForImageClassificationWithTeacher")


class ImageModel(Encoder):
    """A row's `pixel_values` are [3, height, width]. A backend writes `run_images`."""

    described_as = "a model that reads images"
    input_names = ("pixel_values",)

    @property
    def images_per_run(self) -> int:
        """It bounds memory, whatever the size of a batch."""
        return 8 if self.device == "cpu" else 64

    def run_images(self, pixel_values: Array) -> Mapping[str, Array]:
        """From [images, 3, height, width] to outputs with a row for each image."""
        raise NotImplementedError

    def run_batch(self, rows: Sequence[Row]) -> list[dict[str, Array]]:
        results: list[dict[str, Array]] = []
        for _, group in itertools.groupby((row["pixel_values"] for row in rows), np.shape):
            while run := list(itertools.islice(group, self.images_per_run)):
                outputs = self.run_images(np.array(run, np.float32))
                for output in outputs.values():
                    check_finite(output)
                results += [{name: output[row].copy() for name, output in outputs.items()} for row in range(len(run))]
        return results

    def forward(self, images: Sequence[Array] | Array) -> list[dict[str, Array]]:
        """The outputs for each image's pixel values."""
        return self.run_batch([{"pixel_values": image} for image in images])

    @classmethod
    def side_files(cls, repository: Repository) -> list[str]:
        return [*super().side_files(repository), *FILES]


class ImageEncoder(ImageModel):
    """Gives an image its last hidden states and, if the architecture has a way to pool them, one vector."""

    described_as = "an image encoder"
    head_suffix = ""
    output_names = ("hidden_states", "pooled")


class ImageClassifier(ImageModel):
    """Gives an image one logit for each label."""

    described_as = "an image classifier"
    output_names = ("logits",)
