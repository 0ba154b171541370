"""What the operators compute, in NumPy and in double precision."""

import math

import numpy as np

ACTIVATIONS = [
    lambda x: x,
    lambda x: np.maximum(x, 0),
    lambda x: x * np.vectorize(math.erfc)(-x / 2**0.5) / 2,
    lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    lambda x: x * (1 + np.tanh(1.5 * x / 2)) / 2,  # swish, with an alpha of 1.5
]


def norm(x, gain, shift, epsilon):
    x = x.astype(float)
    x = x if shift is None else x - x.mean(-1, keepdims=True)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * gain + (0 if shift is None else shift)


def attention(q, k, v, cosines, sines, bias, *, causal, scale, soft_cap, window):
    """Of one sequence. Queries, keys and values are [tokens, heads, size]."""
    q, k, v = (x.astype(float).repeat(q.shape[1] // x.shape[1], axis=1) for x in (q, k, v))
    for x in (q, k) if cosines is not None else ():
        pairs = cosines.shape[1]
        turned = (x[..., :pairs] + 1j * x[..., pairs : 2 * pairs]) * (cosines + 1j * sines)[: len(x), None]
        x[..., : 2 * pairs] = np.concatenate([turned.real, turned.imag], axis=-1)
    scores = np.einsum("qhs,khs->hqk", q, k) * scale
    if soft_cap:
        scores = soft_cap * np.tanh(scores / soft_cap)
    distances = np.arange(len(k)) - np.arange(len(q))[:, None]
    if bias is not None:
        reach = bias.shape[1] // 2
        scores += bias[:, distances.clip(-reach, reach) + reach]
    scores[:, (causal & (distances > 0)) | (np.abs(distances) >= (window or np.inf))] = -np.inf
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hqk,khs->qhs", weights / weights.sum(-1, keepdims=True), v).reshape(len(q), -1)


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def experts(x, gates, ups, downs, scores, chosen, normalised):
    gate, up = (np.einsum("rw,eiw->rei", x, each.astype(float)) for each in (gates, ups))
    shares = np.exp(scores.astype(float))
    kept = shares * (scores >= np.sort(scores)[:, -chosen, None])
    kept /= (kept if normalised else shares).sum(1, keepdims=True)
    return np.einsum("re,rei,ewi->rw", kept, gate * sigmoid(gate) * up, downs.astype(float))


def convolution(x, taps):
    padded = np.pad(x.astype(float), [(len(taps) - 1, 0), (0, 0)])
    return sum(padded[place : place + len(x)] * tap for place, tap in enumerate(taps))


def delta_rule(qkv, decays, strengths, rates, biases, heads):
    keys, state, results = heads.key_count * heads.key_size, np.zeros((heads[2], heads[1], heads[3])), []
    for row, decay, strength in zip(qkv.astype(float), decays, strengths, strict=True):
        q, k = row[: 2 * keys].reshape(2, heads.key_count, -1).repeat(heads.value_count // heads.key_count, axis=1)
        q, k = (x / np.sqrt((x * x).sum(1, keepdims=True) + 1e-6) for x in (q, k))
        state *= np.exp(-rates * np.logaddexp(0, decay + biases))[:, None, None]
        error = row[2 * keys :].reshape(heads.value_count, -1) - np.einsum("hk,hkv->hv", k, state)
        state += np.einsum("hk,hv,h->hkv", k, error, sigmoid(strength))
        results.append(np.einsum("hk,hkv->hv", q, state).ravel() / heads.key_size**0.5)
    return np.array(results)
