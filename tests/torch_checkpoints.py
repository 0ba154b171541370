"""Tiny random checkpoints of architectures that have no graph, and how to load them."""

from modelyard import build_pipeline
from tests.checkpoints import VOCABULARY_SIZE, randomize, tiny_tokenizer

_STACK = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 64}
_MLP = {**_STACK, "intermediate_size": 48}
_GROUPED = {**_MLP, "num_key_value_heads": 2}
_SIDES = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
}

# One for each kind of cache.
CAUSAL = {
    "opt": {**_STACK, "ffn_dim": 48, "word_embed_proj_dim": 32},  # every token
    "gemma2": {**_GROUPED, "head_dim": 8, "sliding_window": 6},  # a window
    "lfm2": {**_GROUPED, "layer_types": ["conv", "full_attention"]},  # a state beside attention
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},  # a state alone
    "openai-gpt": _STACK,  # none
}
SEQ2SEQ = {
    "bart": {"d_model": 32, "max_position_embeddings": 64, "decoder_start_token_id": 2, **_SIDES},
    "umt5": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
}
OTHERS = {
    "roberta": _MLP,
    "mpnet": _MLP,
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48},
    "gpt_bigcode": _STACK,
    "recurrent_gemma": {**_GROUPED, "num_hidden_layers": 3, "lru_width": 32},
}


def save(folder, model_type, auto_class=None, **settings):
    """Save a checkpoint in `folder`, and return transformers' model as the reference."""
    import transformers

    tokens = {"vocab_size": VOCABULARY_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        model_type, **{**tokens, **{**CAUSAL, **SEQ2SEQ, **OTHERS}[model_type], **settings}
    )
    auto_class = auto_class or ("AutoModelForSeq2SeqLM" if model_type in SEQ2SEQ else "AutoModelForCausalLM")
    model = randomize(getattr(transformers, auto_class).from_config(config))
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return model


def on_torch(task, model, **keywords):
    return build_pipeline(task, model, **{"device": "cpu", "backend": "torch", "threads": 1, **keywords})
