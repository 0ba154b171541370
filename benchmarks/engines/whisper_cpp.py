"""whisper.cpp, set to decode as modelyard does by default: greedily, with timestamps, and carrying no text."""

import ctypes
import sysconfig
from pathlib import Path

from faster_whisper import decode_audio  # pywhispercpp would need the ffmpeg program

from benchmarks.engines.checkpoints import converted, download

# Built from source, the binding looks for its libraries in the build folder, which is gone.
for name in ("ggml-base", "ggml-cpu", "ggml", "whisper"):
    for library in Path(sysconfig.get_path("platlib")).glob(f"lib{name}.so"):
        ctypes.CDLL(str(library))

from pywhispercpp.model import Model  # noqa: E402


class Transcriber:
    def __init__(self, model: str, threads: int, precision: str) -> None:
        def convert(path: Path) -> None:
            from benchmarks.engines.ggml_whisper import write_ggml

            write_ggml(download(model), path, precision)

        self._model = Model(
            str(converted(model, "pywhispercpp", f"{precision}.bin", convert)),
            redirect_whispercpp_logs_to=None,
            n_threads=threads,
            language="en",
            n_max_text_ctx=0,
            print_progress=False,
        )

    def transcribe(self, paths: list[str]) -> list[str]:
        return [" ".join(segment.text for segment in self._model.transcribe(decode_audio(path))) for path in paths]
