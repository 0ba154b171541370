"""A pipeline that tells where it ran, and misbehaves on request. Ray's workers find it through a config's `imports`."""

import os
import signal
import time
from pathlib import Path

from modelyard.errors import InputError
from modelyard.pipelines import Pipeline
from modelyard.registry import PIPELINES
from modelyard.runtime.resources import default_threads


@PIPELINES.register_module("witness", "witness")
class Witness(Pipeline):
    def __init__(self, folder: str, ballast: int = 0) -> None:
        super().__init__()
        self.ballast = ballast
        self.folder = Path(folder)
        self.log("loads", os.getpid())

    def forward(self, inputs):
        if inputs == "bad":
            raise InputError("No good.")
        if inputs == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if str(inputs).startswith("wait"):
            self.log("waiting", os.getpid())
            while not (self.folder / "go").exists():
                time.sleep(0.05)
        self.log("runs", inputs)
        place = {"threads": default_threads(), "gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}
        place["ballast"] = " " * self.ballast
        return {"echo": inputs, "network": os.path.realpath("/proc/self/ns/net").rpartition("/")[2], **place}

    def log(self, name, value):
        with (self.folder / name).open("a") as file:
            file.write(f"{value}\n")
