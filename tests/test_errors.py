import errno

import pytest

from modelyard import ModelyardError, build_pipeline
from modelyard.errors import Blame, DeviceError, InputError, ModelError, PipelineError, blame_for, require, suggest
from tests.onnx_files import graphs


@pytest.mark.parametrize(
    ("name", "names", "sentence"),
    [
        ("LAMA", ["gpt2", "llama"], "Did you mean 'llama'?"),
        ("t5", ["T5", "bert"], "Did you mean 'T5'?"),
        ("zzz", ["b", "a", "a"], "Choose from: a, b."),
        (3, [], "There are none."),
    ],
)
def test_suggestions(name, names, sentence):
    assert suggest(name, names) == sentence


def test_a_missing_extra_is_one_line_that_says_what_to_install():
    with pytest.raises(ModelyardError, match=r'^Flying needs the wings extra: run pip install "\.\[wings\]"[^\n]*$'):
        require("not_installed", extra="wings", purpose="Flying")


def caused(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "blame"),
    [
        (InputError("out of memory"), Blame.INPUT),
        (caused(InputError("Unreadable."), FileNotFoundError(errno.ENOENT, "out of memory.wav")), Blame.INPUT),
        (caused(InputError("Unreadable."), OSError(errno.EIO, "Input/output error")), Blame.MACHINE),
        (caused(PipelineError(), MemoryError()), Blame.MACHINE),
        (caused(PipelineError(), ConnectionRefusedError()), Blame.MACHINE),
        (caused(ModelError(), RuntimeError("CUDA out of memory. Tried to allocate 2 GiB")), Blame.MACHINE),
        (DeviceError("The attention cache is full."), Blame.MACHINE),
        (caused(PipelineError(), KeyError("out of memory")), Blame.UNKNOWN),
        (caused(looped := ModelError(), looped), Blame.UNKNOWN),
    ],
)
def test_whose_fault_an_error_is(error, blame):
    assert blame_for(error) is blame


def test_onnx_runtime_without_memory_is_the_machine_and_a_wrong_shape_is_not(tmp_path):
    graph = graphs.write(tmp_path / "net.onnx", "(float[1] x, int64[n] shape) => (float[a] y) { y = Expand(x, shape) }")
    with build_pipeline(model=graph, device="cpu") as pipe:
        huge, negative = pipe([{"x": [1], "shape": [size]} for size in (2**58, -2)], on_error="return")
    assert (blame_for(huge), blame_for(negative)) == (Blame.MACHINE, Blame.UNKNOWN)


def test_torch_without_memory_is_the_machine():
    import torch

    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**58)
    assert blame_for(caught.value) is Blame.MACHINE
