import asyncio
import threading

import pytest

from modelyard import Pipeline, build_pipeline
from modelyard.errors import InputError


def join_workers():
    for thread in threading.enumerate():
        if thread.name.startswith("modelyard"):
            thread.join(60)
            assert not thread.is_alive()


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
