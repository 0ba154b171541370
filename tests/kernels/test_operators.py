"""Each operator against NumPy, on odd sizes and on every instruction set. One file, so that each host is built once."""

import contextlib

import ml_dtypes
import numpy as np
import pytest

from modelyard.errors import ModelError
from modelyard.graphs import DeltaHeads
from modelyard.graphs.native.blocks import layer_bytes, write_layers
from modelyard.graphs.native.operators import LINEAR, NORM, Kind
from modelyard.graphs.native.packing import Format, pack
from modelyard.graphs.native.steps import step_row
from modelyard.graphs.precision import hadamard
from tests.kernels import references
from tests.kernels.hosts import HOSTS, PROGRAMS, Program, Runtime

STORED = {Format.FP32: np.float32, Format.FP16: np.float16, Format.BF16: ml_dtypes.bfloat16}
MOST_ERROR = {Format.INT8: 0.02, Format.INT4: 0.13}  # of a product's length
SIZES = [1, 2, 7, 16, 17, 31, 32, 33, 63, 70, 129, 290]


@pytest.fixture(scope="module", params=HOSTS)
def run(request, tmp_path_factory):
    name = request.param
    with contextlib.closing(
        Program(name, tmp_path_factory.mktemp(name)) if name in PROGRAMS else Runtime(name)
    ) as host:
        yield host


def floats(random, *shape):
    return random.standard_normal(shape, np.float32)


def product(run, x, weight, format, bias=None):
    return run("Linear", [x, pack(weight, bias, format)], format=int(format), features=len(weight))


@pytest.mark.parametrize("format", Format, ids=lambda format: format.name)
def test_a_product_is_right_and_each_row_has_the_same_bits_alone(run, format):
    random = np.random.default_rng(format)
    for rows in [0, 1, 2, 3, 4, 5, 6, 7, 13, 100]:
        width, depth = (int(size) for size in random.choice(SIZES, 2))
        x, bias = floats(random, rows, depth), floats(random, width)
        x *= 10 ** random.uniform(-6, 6, (rows, 1))
        weight = floats(random, width, depth).astype(STORED.get(format, np.float32))
        found = product(run, x, weight, format, bias)
        expected = x.astype(float) @ weight.astype(float).T + bias
        sizes = np.linalg.norm(x, axis=1, keepdims=True) * np.linalg.norm(weight.astype(float), axis=1)
        allowed = MOST_ERROR[format] * 3 / min(depth, 32) ** 0.5 if format in MOST_ERROR else 1e-6
        assert found.shape == expected.shape
        assert (np.abs(found - expected) <= allowed * sizes + 1e-6).all()
        for start in range(0, rows, 29):
            np.testing.assert_array_equal(product(run, x[start:][:1], weight, format, bias), found[start:][:1])


@pytest.mark.parametrize("format", MOST_ERROR, ids=lambda format: format.name)
def test_rounding_costs_no_more_than_its_bits_imply(run, format):
    random = np.random.default_rng(0)
    x, weight = floats(random, 7, 600), floats(random, 90, 600) * np.logspace(-9, 9, 90, dtype=np.float32)[:, None]
    lengths = np.linalg.norm(weight, axis=1)
    found, expected = product(run, x, weight, format) / lengths, x @ weight.T / lengths
    assert np.linalg.norm(found - expected) < MOST_ERROR[format] * 0.7 * np.linalg.norm(expected)


@pytest.mark.parametrize("format", MOST_ERROR, ids=lambda format: format.name)
def test_the_worst_levels_neither_saturate_nor_wrap(run, format):
    """After the rotation, these rows are flat, or have all their weight in a pair, in half a lane or in one input."""
    places = np.arange(32)
    patterns = [places >= 0, places < 1, places < 2, places % 4 < 2, places % 4 > 1, places < 4, places % 16 < 2]
    rows = np.tile(np.array(patterns, np.float32) @ hadamard(32), 20)
    rows = np.vstack([rows, -rows])
    np.testing.assert_allclose(product(run, rows, rows, format), rows @ rows.T, rtol=0.02, atol=1e-3)


@pytest.mark.parametrize("format", Format, ids=lambda format: format.name)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_number_that_is_not_finite_spoils_its_own_row_alone(run, format, value):
    random = np.random.default_rng(0)
    x, weight = floats(random, 3, 70), floats(random, 20, 70)
    x[0], x[1, 41] = 0, value
    found = product(run, x, weight, format)
    assert not found[0].any()
    assert not np.isfinite(found[1]).any()
    np.testing.assert_array_equal(found[2:], product(run, x[2:], weight, format))


@pytest.mark.parametrize("activation", range(len(references.ACTIVATIONS)))
def test_what_is_fused_into_a_product(run, activation):
    random = np.random.default_rng(activation)
    for _ in range(8):
        rows, width, depth = (int(size) for size in random.choice(SIZES[2:-1], 3))
        x, (gain, shift) = floats(random, rows, depth) + 1, floats(random, 2, depth)
        weights, biases, residual = (
            floats(random, 2, width, depth),
            floats(random, 2, width),
            floats(random, rows, width),
        )
        packed = [pack(weight, bias, Format.FP32) for weight, bias in zip(weights, biases, strict=True)]
        gated, added, normed, shifted, scaled = random.random(5) < 0.5
        factors = floats(random, depth) if scaled else None
        gain, shift = gain if normed else None, shift if normed and shifted else None
        inputs = [x, packed[0], packed[1] if gated else None, gain, shift, residual if added else None, factors]
        found = run("Linear", inputs, features=width, activation=activation, alpha=1.5, epsilon=0.1)

        x = (references.norm(x, gain, shift, 0.1) if normed else x) * (factors if scaled else 1)
        first, second = x @ weights.mT + biases[:, None]
        expected = references.ACTIVATIONS[activation](first) * (second if gated else 1) + residual * added
        np.testing.assert_allclose(found, expected, atol=3e-6 * np.abs(expected).max())


@pytest.mark.parametrize("activation", range(1, len(references.ACTIVATIONS)))
def test_an_activation_is_exact_over_its_whole_range(run, activation):
    x = np.concatenate([np.linspace(-12, 12, 481), np.logspace(-20, 12, 33), -np.logspace(-20, 12, 33), [np.nan]])
    x = x.astype(np.float32)[:, None]
    one = pack(np.ones((1, 1), np.float32), None, Format.FP32)
    found = run("Linear", [x, one], features=1, activation=activation, alpha=1.5)
    np.testing.assert_allclose(found, references.ACTIVATIONS[activation](x.astype(float)), rtol=5e-7, atol=4e-7)


@pytest.mark.parametrize("shifted", [False, True])
def test_norm(run, shifted):
    random = np.random.default_rng(0)
    for width in SIZES:
        x, (gain, shift) = floats(random, 2, int(random.integers(20)), width) * 30 + 5, floats(random, 2, width)
        shift = shift if shifted else None
        found = run("Norm", [x, gain, shift], epsilon=0.01)
        np.testing.assert_allclose(found, references.norm(x, gain, shift, 0.01), atol=1e-5)


def test_a_norm_of_each_head(run):
    random = np.random.default_rng(0)
    for size in SIZES:
        x, gain = floats(random, 5, 3, size), floats(random, size)
        found = run("Norm", [x.reshape(5, -1), gain], epsilon=0.01)
        np.testing.assert_allclose(found, references.norm(x, gain, None, 0.01).reshape(5, -1), atol=1e-5)


def test_combine(run):
    random = np.random.default_rng(0)
    for turn, width in enumerate(SIZES):
        start, activation, multiplies = int(random.integers(9)), turn % len(references.ACTIVATIONS), turn % 2
        x, other = floats(random, turn * 3, start + width + turn % 3), floats(random, turn * 3, width)
        settings = {"start": start, "features": width, "activation": activation, "alpha": 1.5, "factor": -2}
        expected = -2 * references.ACTIVATIONS[activation](x[:, start : start + width].astype(float))
        np.testing.assert_allclose(run("Combine", [x], **settings), expected, atol=3e-6)
        found = run("Combine", [x, other], multiplies=multiplies, **settings)
        np.testing.assert_allclose(found, expected * other if multiplies else expected + other, atol=1e-5)


def experts_call(random, format, rows, width, inner, total):
    shapes = [(inner, width), (inner, width), (width, inner)]
    matrices = [(floats(random, total, *shape) / shape[1] ** 0.5).astype(STORED.get(format, "f")) for shape in shapes]
    packed = [np.concatenate([pack(each, None, format) for each in stack]) for stack in matrices]
    settings = {"format": int(format), "features": inner, "chosen": int(random.integers(total)) + 1}
    return matrices, [floats(random, rows, width), *packed, floats(random, rows, total)], settings


@pytest.mark.parametrize("format", Format, ids=lambda format: format.name)
def test_experts_are_right_and_each_row_has_the_same_bits_alone(run, format):
    random = np.random.default_rng(format)
    for turn, rows in enumerate([1, 2, 7, 40]):
        sizes = *map(int, random.choice(SIZES[5:-1], 2)), int(random.integers(1, 7))
        matrices, inputs, settings = experts_call(random, format, rows, *sizes)
        found = run("Experts", inputs, normalised=turn % 2, **settings)
        expected = references.experts(inputs[0], *matrices, inputs[-1], settings["chosen"], turn % 2)
        assert np.linalg.norm(found - expected) < 2 * MOST_ERROR.get(format, 1e-6) * np.linalg.norm(expected)
        last = [inputs[0][-1:], *inputs[1:-1], inputs[-1][-1:]]
        np.testing.assert_array_equal(run("Experts", last, normalised=turn % 2, **settings), found[-1:])


def in_steps(random, rows, floats_in_state, step):
    """Feeds two sequences in uneven steps, with states that start full of NaN. `step` gets the rows' numbers."""
    cache, done, found = np.full((3, 64 + 4 * floats_in_state), 255, np.uint8), np.zeros(2, int), {}
    while (counts := np.minimum(random.integers(1, 8, 2), rows - done)).any():
        live = np.flatnonzero(counts)
        places = np.concatenate([n * rows + np.arange(done[n], done[n] + counts[n]) for n in live])
        done += counts
        table = np.array([[counts[n], done[n], 2 - 2 * n] for n in live], np.int32)
        found.update(zip(places, step(places, table, cache), strict=True))
    assert (cache[1] == 255).all()
    assert (cache[:, :64] == 255).all()
    return np.array([found[place] for place in range(2 * rows)])


@pytest.mark.parametrize(("width", "count"), [(1, 2), (17, 3), (70, 4), (600, 9)])
def test_a_convolution_carries_its_last_rows(run, width, count):
    random = np.random.default_rng(width)
    x, taps, bias = floats(random, 40, width), floats(random, count, width), floats(random, width)
    found = in_steps(
        random, 20, (count - 1) * width, lambda at, *state: run("Convolution", [x[at], *state, taps, bias], offset=64)
    )
    expected = np.concatenate([references.convolution(half, taps) for half in np.split(x, 2)]) + bias
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 7, 4, 33), (1, 32, 3, 16), (3, 70, 3, 64)])
def test_the_delta_rule_carries_its_matrices(run, shape):
    random, heads = np.random.default_rng(shape), DeltaHeads(*shape)
    qkv = floats(random, 40, 2 * heads.key_count * heads.key_size + heads.width)
    (decays, strengths), (rates, biases) = floats(random, 2, 40, shape[2]) * 3, floats(random, 2, shape[2]) ** 2

    def step(at, *state):
        return run(
            "DeltaRule", [qkv[at], *state, decays[at], strengths[at], rates, biases], offset=64, **heads._asdict()
        )

    found = in_steps(random, 20, shape[2] * shape[1] * (shape[3] + -shape[3] % 32), step)
    halves = zip(*(np.split(each, 2) for each in (qkv, decays, strengths)), strict=True)
    expected = np.concatenate([references.delta_rule(*half, rates, biases, heads) for half in halves])
    np.testing.assert_allclose(found, expected, atol=1e-5)


class Layer:
    """A random attention layer, with a cache that starts full of NaN and hands out its blocks in no order."""

    def __init__(self, seed, kind):
        self.random = random = np.random.default_rng([seed, kind])
        kv_heads, size = int(random.integers(1, 4)), int(random.choice([1, 2, 7, 16, 24, 33, 64, 80, 260]))
        self.heads, self.kv_heads, self.size = kv_heads * int(random.choice([1, 1, 2, 3, 7])), kv_heads, size
        rotates, biased, windowed, capped, half = random.random(5) < [*[0.5 * (kind != Kind.CROSS)] * 3, 0.3, 0.4]
        self.dtype = np.float16 if half else np.float32
        angles = floats(random, 600, int(random.integers(1, size // 2 + 1))) if rotates and size > 1 else None
        self.tables = [None, None] if angles is None else [np.cos(angles), np.sin(angles)]
        self.bias = floats(random, self.heads, int(random.choice([1, 7, 81]))) if biased else None
        self.scoring = {
            "scale": size**-0.5,
            "soft_cap": 1.5 * capped,
            "window": int(random.choice([1, 5, 40])) * int(windowed),
        }
        self.attributes = {
            "kind": int(kind),
            "heads": self.heads,
            "kv_heads": kv_heads,
            "size": size,
            "half": int(half),
        }
        self.lengths = [
            int(length) for length in random.choice([1, 3, 16, 17, 50, 530 if self.heads * size < 70 else 90], 3)
        ]
        counts = [-(-length // 16) for length in self.lengths]
        self.blocks = np.split(random.permutation(sum(counts)), np.cumsum(counts)[:-1])
        self.offset = 64 * (kind == Kind.CAUSAL)
        self.cache = np.full((sum(counts), self.offset + layer_bytes(kv_heads, size, self.dtype)), 255, np.uint8)
        self.qkv = [
            [floats(random, n, count, size) for count in (self.heads, kv_heads, kv_heads)] for n in self.lengths
        ]

    def inputs(self, parts, sequences, together=False):
        qkv = [
            np.concatenate([x.reshape(len(x), x.shape[1] * self.size) for x in each])
            for each in zip(*parts, strict=True)
        ]
        table = np.zeros((len(sequences), max(map(len, sequences))), np.int32)
        for row, values in zip(table, sequences, strict=True):
            row[: len(values)] = values
        cache = None if self.attributes["kind"] == Kind.FULL else self.cache
        return [*[*([np.hstack(qkv)] if together else qkv), None, None][:3], table, cache, *self.tables, self.bias]

    def run(self, run, parts, sequences, together=False):
        found = run(
            "Attention", self.inputs(parts, sequences, together), offset=self.offset, **self.attributes, **self.scoring
        )
        return np.split(found, np.cumsum([len(part[0]) for part in parts])[:-1])

    def check(self, found, q, k, v):
        causal = self.attributes["kind"] == Kind.CAUSAL
        expected = references.attention(q, k, v, *self.tables, self.bias, causal=causal, **self.scoring)
        np.testing.assert_allclose(found, expected, atol=1e-2 if self.dtype == np.float16 else 1e-5)


@pytest.mark.parametrize("seed", range(16))
def test_causal_attention_is_right_and_has_the_same_bits_in_any_chunks(run, seed):
    layer = Layer(seed, Kind.CAUSAL)
    rows = [[length, length, *blocks] for length, blocks in zip(layer.lengths, layer.blocks, strict=True)]
    at_once = layer.run(run, layer.qkv, rows, together=seed % 2)
    for found, qkv in zip(at_once, layer.qkv, strict=True):
        layer.check(found, *qkv)

    layer.cache.fill(255)
    fed = np.zeros(3, int)
    while (fed < layer.lengths).any():
        until = np.minimum(fed + layer.random.choice([0, 1, 1, 2, 9, 150], 3), layer.lengths)
        parts = [[x[start:stop] for x in qkv] for qkv, start, stop in zip(layer.qkv, fed, until, strict=True)]
        rows = [[stop - start, stop, *blocks] for blocks, start, stop in zip(layer.blocks, fed, until, strict=True)]
        for found, whole, start, stop in zip(layer.run(run, parts, rows), at_once, fed, until, strict=True):
            np.testing.assert_array_equal(found, whole[start:stop])
        fed = until


@pytest.mark.parametrize("seed", range(16))
def test_full_attention_is_right_and_has_the_same_bits_alone(run, seed):
    layer = Layer(seed, Kind.FULL)
    results = layer.run(run, layer.qkv, [[length] for length in layer.lengths], together=seed % 2)
    for found, qkv in zip(results, layer.qkv, strict=True):
        layer.check(found, *qkv)
    np.testing.assert_array_equal(layer.run(run, layer.qkv[1:2], [[layer.lengths[1]]])[0], results[1])


@pytest.mark.parametrize("seed", range(8))
def test_cross_attention_reads_what_python_stored(run, seed):
    layer = Layer(seed, Kind.CROSS)
    queries = [[floats(layer.random, count, layer.heads, layer.size)] for count in (1, 11, 4)]
    for (_, *tensors), blocks in zip(layer.qkv, layer.blocks, strict=True):
        write_layers(layer.cache, blocks, [x.astype(layer.dtype).swapaxes(0, 1) for x in tensors])
    rows = [[len(q), length, *blocks] for [q], length, blocks in zip(queries, layer.lengths, layer.blocks, strict=True)]
    for found, [q], (_, k, v) in zip(layer.run(run, queries, rows), queries, layer.qkv, strict=True):
        layer.check(found, q, k, v)


def sound_calls(seed):
    random, format = np.random.default_rng(seed), Format(seed % len(Format))
    x, gain, weights = floats(random, 9, 40), floats(random, 40), pack(floats(random, 70, 40), None, format)
    yield "Norm", [x, gain, gain], {"epsilon": 0.1}
    yield (
        "Linear",
        [x, weights, weights, gain, gain, floats(random, 9, 70)],
        {"format": int(format), "features": 70, "activation": 1},
    )
    yield "Combine", [x, floats(random, 9, 30)], {"start": 10, "features": 30, "activation": 1}
    yield "Experts", *experts_call(random, format, 9, 40, 20, 3)[1:]
    state = [np.array([[4, 4, 1], [5, 7, 0]], np.int32), np.zeros((2, 4096), np.uint8)]
    yield "Convolution", [x, *state, floats(random, 3, 40), gain], {"offset": 64}
    gates = [*floats(random, 2, 9, 2), *floats(random, 2, 2)]
    yield "DeltaRule", [x, *state, *gates], {"offset": 64, **DeltaHeads(1, 10, 2, 10)._asdict()}
    for kind in Kind:
        layer = Layer(seed, kind)
        rows = [
            [n] if kind == Kind.FULL else [n, n, *blocks] for n, blocks in zip(layer.lengths, layer.blocks, strict=True)
        ]
        parts = [qkv[:1] if kind == Kind.CROSS else qkv for qkv in layer.qkv]
        yield "Attention", layer.inputs(parts, rows), {"offset": layer.offset, **layer.attributes, **layer.scoring}


def damaged(random, array):
    wrong = [None, array[:-1], array[..., :-1], array[:0], array[..., :0], np.concatenate([array, array], -1)]
    wrong += [array.flat[0].reshape(()), array.reshape(*[1] * 8, -1), array.astype(np.int8)]
    for value in (-1, -(2**31), 2**31 - 1, 1000) * (array.dtype == np.int32):
        wrong.append(array.copy())
        wrong[-1].flat[random.integers(min(array.size, 3))] = value
    chosen = wrong[random.integers(len(wrong))]
    return None if chosen is None else np.array(chosen)


@pytest.mark.parametrize("seed", range(5))
def test_a_damaged_node_gives_an_error_or_a_result_and_never_a_crash(run, seed):
    random, refused = np.random.default_rng(seed), []
    for op, inputs, attributes in sound_calls(seed):
        run(op, inputs, **attributes)
        numbers = [key for key, value in attributes.items() if isinstance(value, int)]
        for _ in range(30):
            new_inputs, new_attributes = list(inputs), dict(attributes)
            if numbers and random.random() < 0.4:
                new_attributes[random.choice(numbers)] = int(random.choice([-(2**31), -1, 3000, 2**24, 2**31 - 1]))
            else:
                place = random.choice([place for place, array in enumerate(inputs) if array is not None])
                new_inputs[place] = damaged(random, inputs[place])
            try:
                run(op, new_inputs, **new_attributes)
                refused.append(False)
            except ModelError:
                refused.append(True)
    assert np.mean(refused) > 0.7  # some damage is another sound call, such as one with no residual


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([3, 3, 2], "outside the cache"),
        ([3, 3, -1], "outside the cache"),
        ([3, 17, 0], "too few blocks"),
        ([3, 2, 0], "too few keys"),
        ([2, 2, 0], "do not add up"),
        ([3, 21, 0, 1], "longer than the positions"),
    ],
)
def test_a_wrong_index_is_named_and_nothing_is_written(run, row, message):
    cache, table = np.zeros((2, layer_bytes(1, 4, np.float32)), np.uint8), np.ones((20, 2), np.float32)
    inputs = [np.ones((3, 12), np.float32), None, None, np.array([row], np.int32), cache, table, table]
    with pytest.raises(ModelError, match=message):
        run("Attention", inputs, heads=1, kv_heads=1, size=4)
    assert not cache.any()


@pytest.mark.parametrize("spoiled", range(3))
def test_integer_attention_passes_on_what_is_not_finite(run, spoiled):
    qkv = floats(np.random.default_rng(0), 3, 20, 8)
    qkv[spoiled, 7, 3] = np.nan
    found = run(
        "Attention", [*qkv, np.array([[20]], np.int32)], kind=Kind.FULL, heads=1, kv_heads=1, size=8, half=1, scale=1
    )
    assert np.isnan(found[7, 3])


def test_integer_attention_does_not_overflow_on_equal_tokens(run):
    x = np.full((600, 256), 3, np.float32)
    shape = {"kind": Kind.FULL, "heads": 1, "kv_heads": 1, "size": 256, "half": 1, "scale": 1}
    np.testing.assert_allclose(run("Attention", [x, x, x, np.array([[600]], np.int32)], **shape), x, rtol=1e-4)


def test_steps_hand_their_results_on_and_a_damaged_table_is_refused(run):
    random = np.random.default_rng(0)
    x, gain, weight = floats(random, 50, 40), floats(random, 40), floats(random, 40, 40) / 6
    inputs = x, gain, pack(weight, None, Format.FP32)  # in slots 1 to 3
    table = np.stack(
        [
            step_row(NORM, -1, [1, 2], {}),
            step_row(LINEAR, -1, [4, 3], {"features": 40}),
            step_row(LINEAR, 0, [5, 3, -1, -1, -1, 4], {"features": 40}),
        ]
    )
    normed = references.norm(x, gain, None, 0)
    np.testing.assert_allclose(run.steps(table, *inputs), normed @ weight.T @ weight.T + normed, atol=1e-5)

    for row, column in np.ndindex(3, 10):
        for value in (-2, 6, 2**31 - 1):
            wrong = table.copy()
            wrong[row, column] = value
            if (column, value) != (1, -2) or row == 2:  # any negative number means no output
                with pytest.raises(ModelError, match="at step"):
                    run.steps(wrong, *inputs)
    for wrong in (table[:, 1:].copy(), table[:2], table[[2, 1, 0]], table[[0, 1, 2, 2]], table.astype(np.float32)):
        with pytest.raises(ModelError, match="at step"):
            run.steps(wrong, *inputs)
