"""Tiny random T5 and BERT checkpoints, and what transformers makes of them."""

import functools
import io
import json

import numpy as np

from modelyard import build_pipeline
from tests.checkpoints import CORPUS, randomize

FEATURES, SENTENCES, TEXT2TEXT = "feature-extraction", "sentence-embedding", "text2text-generation"
VOCABULARY_SIZE = 256
TEXTS = ["Hello there!", *CORPUS[:2], "fox"]
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
V1_1 = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
BERT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def load(task, model, **keywords):
    return build_pipeline(task, model, **{"device": "cpu", "threads": 1, **keywords})


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


@functools.cache
def sentencepiece_model(**settings):
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*CORPUS, "你好,世界: 中国的首都"]),
        model_writer=model,
        **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "character_coverage": 1.0, **settings},
        vocab_size=100,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def save_word_pieces(folder):
    words = {word.strip(",.!?") for text in CORPUS for word in f"{text} {text.lower()}".split()}
    letters = [prefix + letter for prefix in ("", "##") for letter in "abcdefghijklmnopqrstuvwxyzéH"]
    pieces = sorted({*words, *letters, *",.!?:你好"})
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces]), "utf-8")


def save_t5(folder, model_type="t5", *, auto_class="AutoModelForSeq2SeqLM", own_head=None, **settings):
    """Save a checkpoint in `folder`, and return transformers' model as the reference."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(model_type, vocab_size=VOCABULARY_SIZE, **{**T5, **settings})
    model = getattr(transformers, auto_class).from_config(config)
    if own_head or settings.get("tie_word_embeddings") is False:  # transformers 5 ties every new T5
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    randomize(model).save_pretrained(folder)
    (folder / "spiece.model").write_bytes(sentencepiece_model())
    return model


def save_bert(folder, auto_class="AutoModel", **settings):
    import transformers

    config = transformers.BertConfig(vocab_size=VOCABULARY_SIZE, **{**BERT, **settings})
    model = randomize(getattr(transformers, auto_class).from_config(config))
    model.save_pretrained(folder)
    save_word_pieces(folder)
    return model.base_model


def save_sentence_files(folder, *steps, pooling=None, model=None, **settings):
    """The layout that sentence-transformers wrote before version 5.4. A step is a class name and its config."""
    steps = [("Pooling", {"word_embedding_dimension": 32, **(pooling or {"pooling_mode_mean_tokens": True})}), *steps]
    modules = [("Transformer", ""), *((kind, f"{place}_{kind}") for place, (kind, _) in enumerate(steps, 1))]
    listed = [
        {"idx": place, "name": str(place), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for place, (kind, path) in enumerate(modules)
    ]
    write_json(folder / "modules.json", listed)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 128, "do_lower_case": False, **settings})
    write_json(folder / "config_sentence_transformers.json", model or {})
    for (kind, config), (_, path) in zip(steps, modules[1:], strict=True):
        if config:
            write_json(folder / path / "config.json", config)
        if kind == "Dense":
            _save_dense_weights(folder / path, config)


def dense(inputs=32, outputs=12, activation="activation.Tanh", bias=True):
    sizes = {"in_features": inputs, "out_features": outputs}
    return "Dense", {**sizes, "bias": bias, "activation_function": f"torch.nn.modules.{activation}"}


def _save_dense_weights(folder, config):
    from safetensors.numpy import save_file

    weight = np.random.default_rng(0).normal(0, 0.2, (config["out_features"], config["in_features"])).astype("f4")
    bias = {"linear.bias": weight[:, 0].copy()} if config["bias"] else {}
    save_file({"linear.weight": weight, **bias}, folder / "model.safetensors")


def random_rows(*lengths):
    return [np.random.default_rng(length).integers(3, VOCABULARY_SIZE, length).tolist() for length in lengths]


def reference_states(model, ids):
    import torch

    encoder = model.encoder if model.config.model_type != "bert" else model
    with torch.no_grad():
        return encoder(input_ids=torch.tensor([ids])).last_hidden_state[0].numpy()


def reference_logits(model, source, ids):
    import torch

    with torch.no_grad():
        return model(torch.tensor([source]), decoder_input_ids=torch.tensor([ids])).logits[0].numpy()


def reference_tokens(model, source, **options):
    """What transformers generates, without the start and end tokens."""
    import torch

    tokens = model.generate(torch.tensor([source]), **options)[0, 1:].tolist()
    return tokens[: tokens.index(1)] if 1 in tokens else tokens


def assert_close(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, equal_nan=False, strict=True)


def assert_same_states(pipe, reference, lengths=(1, 9, 150)):
    rows = random_rows(*lengths)
    for row, states in zip(rows, pipe.model(rows), strict=True):
        assert_close(states, reference_states(reference, row))
