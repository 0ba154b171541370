"""Threads, asyncio, and calls that end early: the slot is freed, and the next call works."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from modelyard.errors import ModelError, PipelineError
from tests.checkpoints import CORPUS, save_causal
from tests.generation.helpers import EOS, dictate, load

LETTER = 80
ENDLESS = {"max_new_tokens": 8000}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long-llama")
    save_causal(folder, max_position_embeddings=8192)
    return folder


@pytest.fixture
def pipe(folder):
    with load(folder, max_new_tokens=10) as pipe:
        yield pipe


@pytest.fixture
def endless(pipe):
    """A decoder that never says the end token, and lets other threads run during a step as a graph does."""
    decoder = dictate(pipe, [LETTER])
    decoder.before_step = lambda: time.sleep(0.001)
    return decoder


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


def test_eight_threads_get_what_each_gets_alone(pipe):
    jobs = [
        lambda: pipe(CORPUS),
        lambda: pipe("Hi", temperature=1.0, seed=3),
        lambda: pipe("Hi", num_beams=3),
        lambda: list(pipe.stream_generate(CORPUS[0], stop="e"))[-1]["text"],
        lambda: "".join(chunk["delta"] for chunk in pipe.stream_generate(CORPUS[1])),
        lambda: pipe([{"role": "user", "content": "<|end|>"}]),
        lambda: pipe([{"role": "user", "content": "Hello"}]),
        lambda: pipe("1" * 600 + "<|end|>"),
    ]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda job: job(), jobs * 4))
    assert together == [job() for job in jobs] * 4
    assert pipe.model.engine.active == 0


def test_a_dropped_stream_frees_its_slot(pipe):
    expected = pipe("Hi")
    stream = pipe.stream_generate("Once", min_new_tokens=100, max_new_tokens=100)
    next(stream)
    assert pipe.model.engine.active == 1
    del stream
    assert pipe.model.engine.active == 0
    assert pipe("Hi") == expected


def test_a_stream_dropped_within_a_step_frees_its_slot(pipe, endless):
    """As when the garbage collector finds it there."""
    stream = pipe.stream_generate("Once", **ENDLESS)
    next(stream)
    endless.before_step = stream.close
    assert pipe("Hi")["token_ids"] == [LETTER] * 10
    assert pipe.model.engine.active == 0


def test_an_error_on_the_third_token_reaches_the_reader(pipe):
    decoder = dictate(pipe, [LETTER, LETTER, ModelError("broken")])
    stream = pipe.stream_generate("Hi")
    assert [len(next(stream)["text"]) for _ in range(2)] == [1, 2]
    with pytest.raises(ModelError, match="broken"):
        next(stream)
    assert pipe.model.engine.active == 0
    decoder.script = [LETTER, EOS]
    assert pipe("Hi")["token_ids"] == [LETTER]


@pytest.mark.parametrize("error", [KeyboardInterrupt, ModelError])
def test_a_step_that_breaks_off_fails_its_batch_and_spoils_nothing(pipe, monkeypatch, error):
    def interrupt(*_):
        raise error

    expected = pipe(CORPUS)
    bystander = pipe.stream_generate("Once", min_new_tokens=100, max_new_tokens=100)
    next(bystander)
    with monkeypatch.context() as patch:
        patch.setattr("modelyard.runtime.session.Binding.run", interrupt)
        with pytest.raises(error):
            pipe(CORPUS)
    assert pipe.model.engine.active == 0
    with pytest.raises(ModelError):
        list(bystander)
    assert pipe(CORPUS) == expected


def test_closing_ends_a_paused_stream_with_an_error(pipe, endless):
    stream = pipe.stream_generate("Hi")
    next(stream)
    pipe.close()
    assert pipe.model.engine.active == 0
    with pytest.raises(PipelineError, match="closed"):
        next(stream)
    with pytest.raises(PipelineError, match="closed"):
        pipe("Hi")


def test_closing_within_a_step_does_not_wait_for_itself(pipe, endless):
    """As a signal handler would."""
    endless.before_step = pipe.close
    with pytest.raises(PipelineError, match="closed"):
        pipe("Hi")
    assert endless.steps == 1


def test_closing_ends_calls_in_other_threads(pipe, endless):
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(pipe, "Hi", **ENDLESS) for _ in range(3)]
        asyncio.run(until(lambda: pipe.model.engine.active == 3))
        pipe.close()
        assert [type(call.exception()) for call in calls] == [PipelineError] * 3


def test_the_asyncio_forms_give_the_plain_results(pipe):
    async def main():
        results = await asyncio.gather(*map(pipe.acall, CORPUS))
        return results, [chunk async for chunk in pipe.astream_generate("Hi")]

    assert asyncio.run(main()) == (pipe(CORPUS), list(pipe.stream_generate("Hi")))


async def read_stream(pipe):
    async for _ in pipe.astream_generate("Hi", **ENDLESS):
        pass


@pytest.mark.parametrize("neighbours", [0, 1])
@pytest.mark.parametrize(
    "call",
    [lambda pipe: pipe.acall("Hi", **ENDLESS), lambda pipe: pipe.acall(["Hi"], **ENDLESS), read_stream],
    ids=["acall", "acall-list", "astream_generate"],
)
def test_cancelling_a_task_frees_its_slot_whoever_takes_the_steps(pipe, endless, call, neighbours):
    engine = pipe.model.engine

    async def main():
        others = [asyncio.create_task(pipe.acall("Once", **ENDLESS)) for _ in range(neighbours)]
        await until(lambda: engine.active == neighbours)
        task = asyncio.create_task(call(pipe))
        await until(lambda: engine.active == neighbours + 1)
        task.cancel()
        await until(lambda: engine.active <= neighbours)
        assert endless.steps < ENDLESS["max_new_tokens"]
        assert engine.active == neighbours
        for other in others:
            other.cancel()
        await until(lambda: engine.active == 0)

    asyncio.run(main())
    assert pipe("Hi")["token_ids"] == [LETTER] * 10


def test_leaving_an_async_stream_frees_its_slot_and_its_thread(pipe, endless):
    before = set(threading.enumerate())

    async def main():
        stream = pipe.astream_generate("Hi", **ENDLESS)
        await anext(stream)
        assert pipe.model.engine.active == 1
        await stream.aclose()
        await until(lambda: set(threading.enumerate()) <= before)

    asyncio.run(main())
    assert pipe.model.engine.active == 0
