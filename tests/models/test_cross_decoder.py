import weakref

import numpy as np
import pytest

from modelyard.generation import GenerationOptions, Request
from modelyard.models.backends.onnx import cross_decoder, graph_decoder
from modelyard.runtime.buffers import Buffer, HostBuffer
from tests.encoder_checkpoints import TEXT2TEXT, TEXTS, V1_1, load, random_rows, save_t5
from tests.gpus import pretend_driver


@pytest.fixture(scope="module")
def pipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t5")
    save_t5(folder, **V1_1)
    return load(TEXT2TEXT, folder, kernels="portable")


def submit(engine, source, options):
    request = Request([0], options, 512, context=source)
    engine.submit(request)
    return request


def finish(engine, *requests):
    engine.wait(lambda: all(request.done for request in requests))


def take_steps(engine, count):
    countdown = iter(range(count))
    engine.wait(lambda: next(countdown, None) is None or not (engine.active or engine._scheduler.waiting))


@pytest.mark.parametrize("buffer", [HostBuffer, Buffer])
@pytest.mark.parametrize("seed", range(4))
def test_a_request_gets_what_it_gets_alone_whoever_comes_and_goes(pipe, monkeypatch, buffer, seed):
    random, alone = np.random.default_rng(seed), pipe.model.engine
    engine, requests = type(alone)(pipe.model.new_decoder()), []
    with monkeypatch.context() as patch:
        pretend_driver(patch)
        patch.setattr(cross_decoder, "allocate", buffer)
        patch.setattr(graph_decoder, "allocate", buffer)
        for arrival in range(14):
            [source] = random_rows(random.integers(1, 12 * arrival + 8))  # later ones outgrow the cache
            beams, count = int(random.choice([1, 1, 2, 5])), int(random.integers(1, 14))
            options = GenerationOptions(max_new_tokens=count, num_beams=beams, num_return_sequences=beams)
            requests.append(submit(engine, source, options))
            take_steps(engine, random.integers(4))
            if random.random() < 0.3:
                engine.cancel(requests[random.integers(len(requests))])
        kept = [request for request in requests if not request.cancelled]
        finish(engine, *kept)

    assert len(kept) > 7
    assert engine.active == 0
    for request in kept:
        finish(alone, single := submit(alone, request.context, request.search.options))
        for found, expected in zip(request.result(), single.result(), strict=True):
            assert found.tokens == expected.tokens
            assert found.score == pytest.approx(expected.score, abs=1e-4)


def test_cross_keys_and_values_are_computed_once_for_each_request(pipe, monkeypatch):
    encoder, rows = pipe.model.sessions["encoder"], []
    run = encoder.run
    monkeypatch.setattr(encoder, "run", lambda feeds, names: rows.extend(feeds["input_ids"]) or run(feeds, names))
    pipe(TEXTS, num_beams=3, min_new_tokens=6, max_new_tokens=6, batch_size=2)
    assert len(rows) == len(TEXTS)
    assert sum(name.startswith("cross.") for name in pipe.model.sessions["decoder"].inputs) == 4


def test_an_idle_model_keeps_no_large_cross_cache(pipe, monkeypatch):
    buffers = weakref.WeakSet()

    def allocate(*arguments):
        buffers.add(buffer := HostBuffer(*arguments))
        return buffer

    monkeypatch.setattr(cross_decoder, "allocate", allocate)
    monkeypatch.setattr(cross_decoder, "KEPT_PLACES", 8)
    pipe.model.engine._decoder.reset()
    stream = pipe.stream_generate("Hello", min_new_tokens=40, max_new_tokens=40)
    next(stream)
    assert len(buffers) == 1
    stream.close()
    assert not buffers
