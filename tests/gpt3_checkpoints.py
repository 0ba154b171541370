"""A GPT-2's weights written in ModelScope's two GPT-3 layouts, and ModelScope's own classes as references."""

import contextlib
import functools
import importlib
import json
import sys
from types import SimpleNamespace
from unittest import mock

from tests.checkpoints import CORPUS

CHINESE = [
    "今天天气很好，我们一起去公园散步吧。",
    "南京市长江大桥是一座很有名的桥。\n他来到了网易杭研大厦。",
    "人工智能正在改变世界，模型一个词一个词地写下去。",
]
_LAYER = {
    "ln_1": ("input_layernorm", None),
    "attn.c_attn": ("{}.query_key_value", 0),
    "attn.c_proj": ("{}.dense", 1),
    "ln_2": ("post_attention_layernorm", None),
    "mlp.c_fc": ("mlp.dense_h_to_4h", 0),
    "mlp.c_proj": ("mlp.dense_4h_to_h", 1),
}


def write_json(path, value):
    path.write_text(json.dumps(value))


def save_gpt3(folder, gpt2, shards=None, **settings):
    """With `shards`, in Megatron's layout. Without, in one file."""
    import torch

    c, source = gpt2.config, gpt2.transformer.state_dict()
    attention, stack, tables = (
        ("self_attention", "encoder", "embedding.") if shards else ("attention", "transformer", "")
    )
    words = torch.nn.functional.pad(source["wte.weight"], (0, 0, 0, -c.vocab_size % (shards or 1)))
    tensors = {
        f"{tables}word_embeddings.weight": (words, 0),
        f"{tables}position_embeddings.weight": (source["wpe.weight"], None),
    }
    for kind in ("weight", "bias"):
        tensors[f"{stack}.final_layernorm.{kind}"] = source[f"ln_f.{kind}"], None
        for layer in range(c.n_layer):
            for theirs, (name, axis) in _LAYER.items():
                tensor = source[f"h.{layer}.{theirs}.{kind}"].t()
                if shards and theirs == "attn.c_attn":
                    tensor = tensor.unflatten(0, (3, c.n_head, -1)).transpose(0, 1).flatten(0, 2)
                whole = (kind, axis) == ("bias", 1)
                tensors[f"{stack}.layers.{layer}.{name.format(attention)}.{kind}"] = tensor, None if whole else axis

    (folder / "model" if shards else folder).mkdir(parents=True, exist_ok=True)
    for rank in range(shards or 1):
        state = {
            f"language_model.{name}": (tensor if axis is None else tensor.chunk(shards or 1, axis)[rank]).clone(
                memory_format=torch.contiguous_format
            )
            for name, (tensor, axis) in tensors.items()
        }
        name = f"model/mp_rank_{rank:02}_model_states.pt" if shards else "pytorch_model.bin"
        torch.save({"module": state, "iteration": 7} if shards else state, folder / name)
    config = {
        "model_type": "gpt3",
        "vocab_size": c.vocab_size,
        "hidden_size": c.n_embd,
        "num_hidden_layers": c.n_layer,
        "num_attention_heads": c.n_head,
        "max_position_embeddings": c.n_positions,
        "layernorm_epsilon": c.layer_norm_epsilon,
        "eod_id": c.eos_token_id,
    }
    write_json(folder / "config.json", {**config, **settings})


@functools.cache
def chinese_tokenizer():
    """Byte-level, so that most characters take several tokens, with what ModelScope's class needs."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    specials = ["<sep>", "<pad>", "<|endoftext|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=383, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(CHINESE * 2 + CORPUS, trainer)  # uncut, so some of its tokens span jieba's words
    backend.add_tokens(["\n"])
    return backend


@contextlib.contextmanager
def modelscope_gpt3():
    """Its GPT-3 modules import `megatron_util`. They get a stand-in: Megatron's layers as they are on one rank."""
    import torch

    class Linear(torch.nn.Linear):
        def __init__(self, inputs, outputs, skip_bias_add=False, **_):
            super().__init__(inputs, outputs)
            self.apart = skip_bias_add

        def forward(self, x):
            return (x @ self.weight.T, self.bias) if self.apart else (super().forward(x), None)

    def softmax(fp16, bf16, kind, fused, masking, in_fp32, scale):
        return lambda scores, mask: masking(scores * (scale or 1), mask).softmax(-1)

    stub = mock.MagicMock()
    stub.LayerNorm = lambda size, eps, **_: torch.nn.LayerNorm(size, eps)
    stub.bias_gelu_impl = lambda x, bias: torch.nn.functional.gelu(x + bias, approximate="tanh")
    stub.FusedScaleMaskSoftmax = softmax
    stub.get_global_memory_buffer().get_tensor = lambda shape, dtype, name: torch.zeros(shape, dtype=dtype)
    stub.mpu = SimpleNamespace(
        ColumnParallelLinear=Linear,
        RowParallelLinear=Linear,
        VocabParallelEmbedding=lambda rows, width, **_: torch.nn.Embedding(rows, width),
        get_tensor_model_parallel_world_size=lambda: 1,
        divide=lambda a, b: a // b,
        split_tensor_along_last_dim=lambda tensor, parts: tensor.chunk(parts, -1),
        make_viewless_tensor=lambda inp, **_: inp,
        get_cuda_rng_tracker=lambda: SimpleNamespace(fork=contextlib.nullcontext),
    )
    names = [f"megatron_util{part}" for part in ("", ".global_vars", ".model", ".model.fused_softmax")]
    stub.StreamingOutputMixin = object
    names.append("modelscope.utils.streaming_output")  # it does not import on transformers 5
    sys.modules.update(dict.fromkeys(names, stub))
    try:
        parts = ("backbone", "configuration", "distributed_gpt3")
        yield SimpleNamespace(**{part: importlib.import_module(f"modelscope.models.nlp.gpt3.{part}") for part in parts})
    finally:
        for name in names:
            del sys.modules[name]
