import gzip
import io
import itertools
import pickle
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from modelyard import ModelyardError, Pipeline, build_pipeline
from modelyard.errors import ConfigError, InputError, PipelineError
from modelyard.pipelines import Options
from modelyard.pipelines.batching import BATCHES_AHEAD
from modelyard.registry import PIPELINES


class Wrap(Pipeline):
    def postprocess(self, outputs):
        return {"got": outputs}


class Double(Pipeline):
    """Fails in the hook that the input's value stands for."""

    def preprocess(self, inputs):
        if inputs == -1:
            raise InputError("Too small.")
        return np.array([inputs])

    def forward(self, inputs):
        if -2 in inputs:
            raise ZeroDivisionError("in forward")
        return inputs * 2

    def postprocess(self, outputs):
        if outputs == -6:
            raise KeyError("in postprocess")
        return outputs.item()


def test_the_smallest_pipeline_needs_no_further_set_up():
    @PIPELINES.register_module("my-task", module_name="my-pipeline")
    class MyPipeline(Pipeline):
        def preprocess(self, inputs): ...
        def forward(self, inputs): ...
        def postprocess(self, outputs): ...

    pipe = build_pipeline("my-task")
    assert (type(pipe), pipe.task, pipe.device, pipe.model) == (MyPipeline, "my-task", "cpu", None)
    assert (pipe("a"), pipe(["a", "b"]), list(pipe.stream_generate("a"))) == (None, [None, None], [None])


@pytest.mark.parametrize(
    "one", ["ab", b"ab", bytearray(2), Path("a"), {"a": 1}, (1, 2), np.zeros(2), io.BytesIO(b"a\nb"), 3, None], ids=type
)
def test_what_is_one_input(one):
    assert Wrap()(one)["got"] is one


@pytest.mark.parametrize(
    "opened",
    [tempfile.NamedTemporaryFile, tempfile.SpooledTemporaryFile, lambda: gzip.open(io.BytesIO())],  # noqa: SIM115
)
def test_a_wrapped_binary_file_is_one_input(opened):
    with opened() as file:
        assert Wrap()(file)["got"] is file


class Squares:
    """A map-style data set which, like many, never raises IndexError."""

    mode = "batch"

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return index**2


class Column:
    """Has a method `mode`, as a pandas Series does."""

    def mode(self): ...

    def __iter__(self):
        return iter([0, 1, 4])


@pytest.mark.parametrize("make", [Squares, Column, lambda: iter([0, 1, 4]), lambda: dict.fromkeys([0, 1, 4]).keys()])
def test_other_iterables_give_an_iterator(make):
    results = Double()(make())
    assert next(results) == 0
    assert list(itertools.islice(results, 5)) == [2, 8]


def test_a_text_file_gives_its_lines_and_stays_open():
    file = io.StringIO("a\nb\n")
    results = Wrap()(file)
    assert next(results) == {"got": "a\n"}
    results.close()
    assert file.read() == "b\n"


@pytest.mark.parametrize(("inputs", "results"), [([], []), ([3], [6]), ([3, 1, 2], [6, 2, 4])])
@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_list_gives_a_list_in_order(inputs, results, batch_size):
    assert Double()(inputs, batch_size=batch_size) == results


@pytest.mark.parametrize(("batch_size", "ahead"), [(None, 1), (1, 1), (4, 4 * BATCHES_AHEAD)])
def test_an_endless_iterator_is_read_only_so_far_ahead(batch_size, ahead):
    source = itertools.count()
    results = Double()(source, batch_size=batch_size)
    assert next(source) == 0
    assert next(results) == 2
    assert next(source) == 1 + ahead


@pytest.mark.parametrize("batch_size", [None, 4])
def test_items_read_before_their_source_broke_get_their_results(batch_size):
    def source():
        yield from (1, 2)
        raise OSError("the disk went away")

    results = Double()(source(), batch_size=batch_size, on_error="return")
    assert [next(results), next(results)] == [2, 4]
    with pytest.raises(OSError, match="went away"):
        next(results)


@pytest.mark.parametrize("batch_size", [None, 8])
class TestFailures:
    def test_a_bad_item_is_named_by_its_index(self, batch_size):
        with pytest.raises(InputError, match=r"^Input 2: Too small") as caught:
            Double()([1, 2, -1], batch_size=batch_size)
        assert pickle.loads(pickle.dumps(caught.value)).index == 2

    def test_a_hooks_own_exception_keeps_its_type(self, batch_size):
        with pytest.raises(ZeroDivisionError) as caught:
            Double()([1, -2], batch_size=batch_size)
        assert caught.value.__notes__ == ["It was raised for input 1."]

    def test_returned_errors_take_their_items_places(self, batch_size):
        first, *errors, last = Double()([1, -1, -2, -3, 5], batch_size=batch_size, on_error="return")
        assert (first, last) == (2, 10)
        assert [(type(e), e.index) for e in errors] == [(InputError, 1), (PipelineError, 2), (PipelineError, 3)]
        assert isinstance(errors[1].__cause__, ZeroDivisionError)

    def test_one_input_has_no_index(self, batch_size):
        assert str(Double()(-1, batch_size=batch_size, on_error="return")) == "Too small."
        with pytest.raises(InputError, match=r"^Too small"):
            Double()(-1, batch_size=batch_size)


def test_an_error_with_its_own_constructor_can_be_returned():
    class TooLong(ModelyardError):
        def __init__(self, length, limit):
            super().__init__(f"{length} > {limit}")
            self.limit = limit

    class Strict(Pipeline):
        def forward(self, inputs):
            raise TooLong(inputs, 1)

    [error] = Strict()([2], on_error="return")
    assert (type(error), str(error), error.limit) == (TooLong, "Input 0: 2 > 1", 1)


@pytest.mark.parametrize("call", [lambda p: p("a"), lambda p: p(["a"]), lambda p: list(p.stream_generate("a"))])
def test_a_result_must_have_its_tasks_keys(call):
    @PIPELINES.register_module("text-generation", "terse")
    class Terse(Pipeline):
        def forward(self, inputs):
            return {"text": inputs, "usage": {}}

    with pytest.raises(PipelineError, match="must have token_ids, finish_reason; Terse"):
        call(Terse())


class ScaleRecord(Options):
    factor: int
    offset: int = 0


@dataclass(frozen=True)
class ScaleDataclass:
    factor: int
    offset: int = 0


@pytest.mark.parametrize("record", [ScaleRecord, ScaleDataclass])
class TestOptions:
    @pytest.fixture(autouse=True)
    def _register(self, record, restored_registries):
        @PIPELINES.register_module("scale")
        class Scale(Pipeline):
            Options = record

            def preprocess(self, offset, factor):  # the item's parameter may share an option's name
                return offset * factor

            def forward(self, inputs, **options):
                return inputs, options

            def postprocess(self, outputs, options):
                return *outputs, options

    def test_hooks_get_what_they_name(self, record):
        pipe = build_pipeline("scale", factor=2, offset=1)
        assert pipe(5, factor="3") == (15, {"factor": 3, "offset": 1}, record(factor=3, offset=1))
        assert pipe(5)[0] == 10

    def test_a_required_option_may_wait_for_the_call(self):
        pipe = build_pipeline("scale", offset=1)
        assert pipe(5, factor=2)[0] == 10
        with pytest.raises(ConfigError, match="'factor' is missing"):
            pipe(5)

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"ofset": 1}, "Did you mean 'offset'"),
            ({"batchsize": 1}, "Did you mean 'batch_size'"),
            ({"offset": "x"}, "'offset' is 'x'"),
            ({"batch_size": 0}, "'batch_size' is 0"),
            ({"on_error": "skip"}, "'raise' or 'return'"),
        ],
    )
    def test_a_wrong_option_is_refused_before_any_input_is_read(self, options, message):
        with pytest.raises(ConfigError, match=message):
            build_pipeline("scale", factor=1)(iter([1]), **options)
        with pytest.raises(ConfigError, match=message):
            build_pipeline("scale", **options)


@pytest.mark.parametrize("key", ["precision", "threads", "revision", "device", "world_size", "draft_model"])
def test_load_keys_are_refused_in_calls(key):
    with pytest.raises(ConfigError, match=f"'{key}' says how the model is loaded"):
        Wrap()("a", **{key: 1})


class Spell(Wrap):
    finished = False

    def stream(self, inputs):
        try:
            yield from inputs
        finally:
            self.finished = True


def test_each_streamed_output_is_postprocessed():
    assert list(Spell().stream_generate("ab")) == [{"got": "a"}, {"got": "b"}]


def test_a_dropped_stream_closes_its_hook():
    pipe = Spell()
    chunks = pipe.stream_generate("abc")
    next(chunks)
    chunks.close()
    assert pipe.finished


def test_a_stream_takes_one_input():
    with pytest.raises(InputError, match="one input"):
        Spell().stream_generate(["a"])


def test_threads_do_not_see_each_others_options(tiny_llama):
    pipe = build_pipeline("text-generation", tiny_llama, min_new_tokens=8)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda n: pipe(f"fox {n}", max_new_tokens=8 + n), range(16)))
    assert results == [pipe(f"fox {n}", max_new_tokens=8 + n) for n in range(16)]


def test_a_closed_pipeline_refuses_work_that_is_new_or_under_way(tmp_path):
    with Spell() as pipe:
        unstarted, started, chunks = pipe(iter("ab")), pipe(iter("ab")), pipe.stream_generate("ab")
        next(started), next(chunks)
    pipe.close()
    for use in (lambda: pipe("a"), lambda: pipe.save_pretrained(tmp_path), unstarted.__next__, started.__next__):
        with pytest.raises(PipelineError, match="closed"):
            use()
    with pytest.raises(PipelineError, match="closed"):
        next(chunks)
