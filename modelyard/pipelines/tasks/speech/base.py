"""What speech pipelines share, whatever their model: the options, excerpts, and live audio."""

from collections.abc import Generator, Mapping
from typing import Any

from modelyard.errors import ConfigError
from modelyard.pipelines import Pipeline
from modelyard.pipelines.items import is_one_input
from modelyard.pipelines.tasks.speech.live import Hearer, Live
from modelyard.pipelines.tasks.speech.options import SpeechOptions


class SpeechPipeline(Pipeline):
    Options = SpeechOptions
    word_times = {"timestamps": "word"}

    def preprocess(self, inputs: Any, options: SpeechOptions | None = None) -> Any:
        """A preprocessor of the user's own may take no excerpt, so it gets one only if that was asked for."""
        whole = options is None or options.is_whole
        return self.preprocessor(inputs) if whole else self.preprocessor(inputs, excerpt=options)

    def _start_stream(self, inputs: Any, options: Mapping[str, Any]) -> Generator[Any]:
        """With the option `live`, `inputs` is a pipe or an iterable of sample blocks, and text comes within seconds.

        A chunk's `delta` is then final, and its `pending` is the text after it, which may still change.
        """
        options = dict(options)
        if not isinstance(live := options.pop("live", False), bool):
            raise ConfigError(f"{self.task}: 'live' is {live!r:.50}: should be true or false.")
        if not live:
            return super()._start_stream(inputs, options)
        call = self._plan(options)
        checked = {**call.preprocess, **call.forward, **call.stream}["options"]
        recording = self.preprocess(inputs if is_one_input(inputs) else iter(inputs), **call.preprocess)
        return self._chunks(Live(self._hearer(checked, recording.name), checked).chunks(recording), call)

    def _hearer(self, options: SpeechOptions, name: str) -> Hearer:
        """For the live recording of that name."""
        raise NotImplementedError
