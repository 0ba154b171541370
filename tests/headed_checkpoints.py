"""Tiny random encoders with each head, and transformers' models as their reference."""

import numpy as np

from tests.checkpoints import randomize
from tests.encoder_checkpoints import BERT, VOCABULARY_SIZE, save_word_pieces, write_json

CLASSIFY, TAG, RANK = "text-classification", "token-classification", "text-ranking"
FILL, ZERO_SHOT, ANSWER = "fill-mask", "zero-shot-classification", "question-answering"
HEADS = {
    "feature-extraction": "",
    CLASSIFY: "ForSequenceClassification",
    TAG: "ForTokenClassification",
    ANSWER: "ForQuestionAnswering",
    FILL: "ForMaskedLM",
}
LABELS = {
    CLASSIFY: ["contradiction", "entailment", "neutral"],
    TAG: ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"],
    RANK: ["LABEL_0"],
}
_V3 = {"relative_attention": True, "pos_att_type": "p2c|c2p", "position_biased_input": False, "position_buckets": 8}
_MODERN = {"num_hidden_layers": 4, "local_attention": 8, "cls_token_id": 2, "sep_token_id": 3}
ENCODERS = {
    "bert": ("bert", BERT),
    "distilbert": ("distilbert", {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48}),
    "roberta": ("roberta", {**BERT, "type_vocab_size": 1}),
    "xlm-roberta": ("xlm-roberta", {**BERT, "type_vocab_size": 2, "tie_word_embeddings": False}),
    "mpnet": ("mpnet", BERT),
    "modernbert": ("modernbert", {**BERT, **_MODERN}),
    "modernbert-biased": (
        "modernbert",
        {**BERT, **_MODERN, "classifier_pooling": "mean"}
        | dict.fromkeys(("norm_bias", "mlp_bias", "attention_bias", "classifier_bias"), True),
    ),
    "deberta-v3": ("deberta-v2", {**BERT, **_V3, "share_att_key": True, "norm_rel_ebd": "layer_norm"}),
    "deberta-v2": (
        "deberta-v2",
        {**BERT, **_V3, "position_buckets": -1, "max_relative_positions": 9, "legacy": False}
        | {"conv_kernel_size": 3, "position_biased_input": True, "type_vocab_size": 2},
    ),
}
NO_GRAPH = {"electra": ("electra", {**BERT, "embedding_size": 16})}


def save_headed(folder, task, encoder="bert", positions=64, labels=None, **more):
    import transformers

    model_type, settings = {**ENCODERS, **NO_GRAPH}[encoder]
    head_task = task if task in HEADS else CLASSIFY
    labels = labels or LABELS.get(task, LABELS.get(head_task))
    named = {"id2label": dict(enumerate(labels)), "label2id": {x: i for i, x in enumerate(labels)}} if labels else {}
    sizes = {"vocab_size": VOCABULARY_SIZE, "max_position_embeddings": positions}
    tokens = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    config = transformers.AutoConfig.for_model(model_type, **{**sizes, **tokens, **settings, **named, **more})
    model = randomize(getattr(transformers, f"AutoModel{HEADS[head_task]}").from_config(config))
    model.save_pretrained(folder)
    save_word_pieces(folder)
    with (folder / "vocab.txt").open("r+", encoding="utf-8") as file:
        file.write("".join(f"\nw{place}" for place in range(len(file.readlines()), VOCABULARY_SIZE)))
    write_json(
        folder / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer", "model_max_length": positions - 2}
    )
    return model


def reference_output(model, row):
    import torch

    typed = getattr(model.config, "type_vocab_size", 0) > 1 and model.config.model_type != "mpnet"
    inputs = {name: torch.tensor([row[name]]) for name in ("input_ids", "token_type_ids")[: 1 + typed] if name in row}
    with torch.no_grad():
        outputs = model(**inputs)
    if "start_logits" in outputs:
        return np.stack([outputs.start_logits[0], outputs.end_logits[0]], axis=-1)
    return outputs[0][0].numpy()


def their_pipeline(task, folder):
    import transformers

    return transformers.pipeline(task, str(folder), device="cpu", dtype="float32")
