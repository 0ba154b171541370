"""A speech model that was exported as a single file."""

import os
from typing import Any

from modelyard.errors import DeviceError
from modelyard.models.lookup import ONNX_TYPE
from modelyard.models.onnx_file import OnnxModel
from modelyard.registry import MODELS
from modelyard.runtime.devices import parse_device
from modelyard.tasks import Tasks


@MODELS.register_module(Tasks.auto_speech_recognition, module_name=ONNX_TYPE)
class SpeechFile(OnnxModel):
    def __init__(self, model_dir: str | os.PathLike[str], *, device: str | None = None, **options: Any) -> None:
        if (asked := parse_device(device)) and asked.kind != "cpu":
            raise DeviceError(f"A single file runs on a CPU. For {device}, name the source checkpoint instead.")
        super().__init__(model_dir, device="cpu", **options)
