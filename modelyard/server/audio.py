"""/v1/audio/transcriptions and /v1/audio/translations."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Annotated, Any, Literal

from fastapi import Form, Response, UploadFile
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, ConfigDict, Field

from modelyard.preprocessors.audio.excerpts import Time, Track
from modelyard.preprocessors.audio.languages import LANGUAGES
from modelyard.server.bodies import Parameters, json_response, new_router
from modelyard.server.errors import ApiError, naming
from modelyard.server.events import EventStream
from modelyard.server.served import Service, TheService, only
from modelyard.subtitles import CueLimits, to_srt, to_vtt

router = new_router("OpenAI")

_FRAMES_A_SECOND = 100  # the unit of `seek`
_PROMPT_CHARACTERS = 16_384  # far more than the 224 tokens that Whisper keeps
_TEXT_FORMATS: dict[int | str, dict[str, Any]] = {200: {"content": {"text/plain": {}, "text/event-stream": {}}}}
_SUBTITLES = {"srt": to_srt, "vtt": to_vtt}
_UPLOAD = Form(media_type="multipart/form-data")


class TranslationRequest(Parameters):
    model_config = ConfigDict(strict=False)  # a form's values are all text

    file: UploadFile
    model: str
    prompt: str | None = Field(None, max_length=_PROMPT_CHARACTERS)
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    temperature: float = Field(0, ge=0, le=1, description="At 0 it rises by itself, for a window that fails.")

    # These are not OpenAI's. Its client sends them with `extra_body`.
    multilingual: bool | None = Field(None, description="Follow changes of language.")
    track: Track | None = Field(None, description="An audio track's number from 0, its language tag or its title.")
    start: Time | None = Field(None, description="Where to begin: seconds, or a time such as 1:30.")
    end: Time | None = None
    max_line_width: int | None = Field(None, description="For srt and vtt, in columns.")
    max_lines: int | None = None
    max_cue_seconds: float | None = None

    def given(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}


class TranscriptionRequest(TranslationRequest):
    neutral = {
        "chunking_strategy": ("auto",),
        **dict.fromkeys(("include[]", "keywords[]", "languages[]"), ()),
        **dict.fromkeys(("known_speaker_names[]", "known_speaker_references[]"), ()),
    }

    language: str | None = Field(None, max_length=64)
    stream: bool = False
    granularities: list[Literal["word", "segment"]] = Field([], alias="timestamp_granularities[]")


class Word(BaseModel):
    word: str
    start: float
    end: float


class Segment(BaseModel):
    id: int
    seek: int
    start: float
    end: float
    text: str
    tokens: list[int] = Field(validation_alias="token_ids")
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    language: str | None = Field(None, description="Its code, such as de.")


class AudioUsage(BaseModel):
    type: Literal["duration"] = "duration"
    seconds: float


class Transcript(BaseModel):
    text: str
    usage: AudioUsage


class VerboseTranscript(Transcript):
    task: Literal["transcribe", "translate"]
    language: str
    duration: float
    segments: list[Segment]
    words: list[Word] | None = None


@router.post("/audio/transcriptions", response_model=Transcript | VerboseTranscript, responses=_TEXT_FORMATS)
async def create_transcription(request: Annotated[TranscriptionRequest, _UPLOAD], service: TheService) -> Response:
    """Write down the speech in an audio or video file."""
    if request.granularities and request.response_format != "verbose_json":
        raise ApiError("'timestamp_granularities' needs the response_format verbose_json.", "timestamp_granularities")
    if request.stream and request.response_format not in ("json", "text"):
        raise ApiError("'stream' needs the response_format json or text.", "stream")
    options: dict[str, Any] = {"translate": False}
    options |= {"language": request.language} if request.language else {}
    options |= {"timestamps": "word"} if "word" in request.granularities else {}
    return await _answer(request, service, options, "language" if request.language else None, stream=request.stream)


@router.post("/audio/translations", response_model=Transcript | VerboseTranscript, responses=_TEXT_FORMATS)
async def create_translation(request: Annotated[TranslationRequest, _UPLOAD], service: TheService) -> Response:
    """Write down the speech in an audio or video file, in English."""
    return await _answer(request, service, {"translate": True}, "model")


async def _answer(
    request: TranslationRequest, service: Service, options: dict[str, Any], param: str | None, *, stream: bool = False
) -> Response:
    """`param` is the parameter that the pipeline is most likely to find fault with."""
    served, limits = service.find(request.model, "audio"), _cue_limits(request)
    if request.end is not None and request.end <= (request.start or 0):
        raise ApiError("'end' must come after 'start'.", "end")
    param = "multilingual" if request.multilingual and not param else param
    options = {"max_duration": served.longest_audio(service.limits), **options}
    options |= request.given("multilingual", "track", "start", "end")
    options |= served.pipe.word_times if request.response_format in _SUBTITLES else {}
    options |= {"initial_prompt": request.prompt} if request.prompt else {}
    options |= {"temperature": request.temperature} if request.temperature else {}
    if request.response_format not in ("json", "text"):
        options.setdefault("timestamps", True)
    audio = await request.file.read()  # the pipeline gets the bytes alone, never the file's name
    with naming("file", param):
        if stream:
            return await EventStream.start(_events(served.stream(audio, options)))
        result = await only(served.call(audio, options))

    if write := _SUBTITLES.get(request.response_format):
        return PlainTextResponse(await served.run(lambda: write(result["segments"], **limits)))
    if request.response_format == "text":
        return PlainTextResponse(result["text"] + "\n")
    usage = AudioUsage(seconds=result["duration"] - (request.start or 0))
    if request.response_format == "json":
        return json_response(Transcript(text=result["text"], usage=usage))
    return json_response(_verbose(result, options, usage).model_dump(exclude_none=True))


def _cue_limits(request: TranslationRequest) -> dict[str, Any]:
    limits = request.given("max_line_width", "max_lines", "max_cue_seconds")
    for name, value in limits.items():
        if request.response_format not in _SUBTITLES:
            raise ApiError(f"'{name}' needs the response_format srt or vtt.", name)
        with naming(name, name):
            CueLimits(**{name: value})
    return limits


async def _events(chunks: AsyncGenerator[Any]) -> AsyncGenerator[dict[str, Any]]:
    text = ""
    async with aclosing(chunks):
        async for chunk in chunks:
            text = chunk["text"]
            if delta := chunk.get("delta", text):
                yield {"type": "transcript.text.delta", "delta": delta}
    yield {"type": "transcript.text.done", "text": text}


def _verbose(result: Mapping[str, Any], options: Mapping[str, Any], usage: AudioUsage) -> VerboseTranscript:
    segments, language = result["segments"], "en" if options["translate"] else result["language"] or ""
    words = [Word(**word | {"word": word["word"].strip()}) for each in segments for word in each.get("words", ())]
    return VerboseTranscript(
        task="translate" if options["translate"] else "transcribe",
        language=LANGUAGES.get(language, language),
        duration=result["duration"],
        text=result["text"],
        segments=[
            Segment.model_validate({**each, "id": index, "seek": round(each["start"] * _FRAMES_A_SECOND)})
            for index, each in enumerate(segments)
        ],
        words=words if options["timestamps"] == "word" else None,
        usage=usage,
    )
