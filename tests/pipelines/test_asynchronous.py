import asyncio
import random
import threading
import time
from contextlib import aclosing

import pytest

from modelyard import Pipeline, build_pipeline
from modelyard.errors import InputError, PipelineError


def workers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("modelyard")]


def join_workers():
    deadline = time.monotonic() + 60
    while workers():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def pipe(tiny_llama):
    with build_pipeline("text-generation", tiny_llama, max_new_tokens=6) as made:
        yield made


def test_the_asyncio_forms_equal_the_plain_ones(pipe):
    async def main():
        chunks = [chunk async for chunk in pipe.astream_generate("fox")]
        return chunks, await asyncio.gather(pipe.acall("fox"), pipe.acall(["a", "b"]), pipe.acall(iter("ab")))

    chunks, results = asyncio.run(main())
    assert chunks == list(pipe.stream_generate("fox"))
    assert results == [pipe("fox"), pipe(["a", "b"]), pipe(["a", "b"])]


def test_errors_reach_the_awaiter(pipe):
    with pytest.raises(InputError, match="Input 1"):
        asyncio.run(pipe.acall(["a", 3]))


def test_more_calls_run_at_once_than_a_default_pool_has_threads():
    together = threading.Barrier(40, timeout=60)

    class Meet(Pipeline):
        def forward(self, inputs):
            return together.wait()

    async def main():
        return await asyncio.gather(*map(Meet().acall, range(40)))

    assert sorted(asyncio.run(main())) == list(range(40))


def test_calls_that_wait_for_the_engine_share_one_thread(pipe):
    engine, step, released = pipe.model.engine, pipe.model.engine._decoder.step, threading.Event()
    engine._decoder.step = lambda feeds: released.wait(60) and step(feeds)

    async def streamed(prompt):
        return [chunk async for chunk in pipe.astream_generate(prompt)][-1]

    async def main():
        results = asyncio.gather(*(call(str(number)) for number in range(40) for call in (pipe.acall, streamed)))
        async with asyncio.timeout(60):
            while len(engine._scheduler.waiting) + engine.active < 80 or len(workers()) > 1:
                await asyncio.sleep(0.01)
        released.set()
        return await results

    texts = [result["text"] for result in asyncio.run(main())]
    assert texts[::2] == texts[1::2] == [pipe(str(number))["text"] for number in range(40)]


@pytest.mark.parametrize("seed", range(3))
def test_slow_readers_cancels_and_plain_calls_leave_each_answer_as_it_is_alone(pipe, seed):
    chance = random.Random(seed)
    expected = {prompt: pipe(prompt, max_new_tokens=20)["text"] for prompt in ("a", "fox", "the sea")}

    async def client(prompt, kind):
        if kind == "plain":
            return (await asyncio.to_thread(pipe, prompt, max_new_tokens=20))["text"]
        if kind == "whole":
            return (await pipe.acall(prompt, max_new_tokens=20))["text"]
        text = ""
        async with aclosing(pipe.astream_generate(prompt, max_new_tokens=20)) as chunks:
            async for chunk in chunks:
                text += chunk["delta"]
                await asyncio.sleep(chance.choice([0, 0, 0.01]))
        return text

    async def main():
        prompts = chance.choices(list(expected), k=60)
        tasks = [asyncio.create_task(client(each, chance.choice(["plain", "whole", "stream"]))) for each in prompts]
        for task in tasks[::3]:
            await asyncio.sleep(chance.uniform(0, 0.003))
            task.cancel()
        await asyncio.wait(tasks)
        return [
            (task.result(), expected[each]) for task, each in zip(tasks, prompts, strict=True) if not task.cancelled()
        ]

    got, wanted = zip(*asyncio.run(main()), strict=True)
    join_workers()
    assert (got, pipe.model.engine.active) == (wanted, 0)


def test_closing_ends_the_streams_that_wait(pipe):
    async def main():
        streams = [pipe.astream_generate("fox", min_new_tokens=200, max_new_tokens=200) for _ in range(3)]
        for stream in streams:
            await anext(stream)
        pipe.close()
        for stream in streams:
            with pytest.raises(PipelineError, match="closed"):
                [_ async for _ in stream]

    asyncio.run(main())
    join_workers()


def cancel_within(call, owner, method):
    """Cancel the call while it is in that method for the first time. Returns how often the method ran."""
    entered, cancelled, runs = threading.Event(), threading.Event(), []
    original = getattr(owner, method)

    def gate(*arguments, **keywords):
        runs.append(1)
        entered.set()
        cancelled.wait(60)
        return original(*arguments, **keywords)

    async def main():
        task = asyncio.ensure_future(call())
        await asyncio.to_thread(entered.wait, 60)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        cancelled.set()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, gate)
        asyncio.run(main())
        join_workers()
    return len(runs)


@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_cancelled_list_stops_after_the_batch_under_way(batch_size):
    pipe = Pipeline()
    assert cancel_within(lambda: pipe.acall(list(range(20)), batch_size=batch_size), pipe, "forward") == 1


@pytest.mark.parametrize("call", [lambda p: p.acall("fox"), lambda p: anext(p.astream_generate("fox"))])
def test_cancelling_generation_frees_its_slot(pipe, call):
    expected, engine = pipe("fox"), pipe.model.engine
    assert cancel_within(lambda: call(pipe), engine._decoder, "step") == 1
    assert engine.active == 0
    assert pipe("fox") == expected


def test_leaving_a_stream_frees_its_slot(pipe):
    async def main():
        async for _ in pipe.astream_generate("fox", min_new_tokens=200, max_new_tokens=200):
            return pipe.model.engine.active
        return None

    assert asyncio.run(main()) == 1
    join_workers()
    assert pipe.model.engine.active == 0
