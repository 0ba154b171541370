"""Tiny random checkpoints, saved by transformers, with tokenizers small enough to match."""

import functools
import re

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
VOCABULARY_SIZE = 384
CORPUS = [
    "Once upon a time there was a quick brown fox, and the fox jumps over the lazy dog.",
    "Hello there! How are you today? The weather in the mountains is cold and bright.",
    "A model reads tokens and writes tokens, one after another, until it has to stop.",
    "She sells sea shells on the sea shore, while he paints seven small yellow boats.",
]

_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
_GEMMA = {**_LLAMA, "head_dim": 32, "sliding_window": 8, "query_pre_attn_scalar": 20}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.6, "logits_scaling": 1.5}
_DELTA = {
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 16,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 24,
}
CAUSAL = {
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256},
    "llama": _LLAMA,
    "mistral": {**_LLAMA, "sliding_window": 8},
    "qwen2": _LLAMA,
    "qwen3": {**_LLAMA, "head_dim": 32},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0},
    "gemma3_text": {**_GEMMA, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt_neox": {key: value for key, value in _LLAMA.items() if key != "num_key_value_heads"},
    "granite": {**_LLAMA, **_GRANITE},
    "olmo2": _LLAMA,
    "phi3": {**_LLAMA, "pad_token_id": 0},
    "smollm3": {**_LLAMA, "pad_token_id": 0, "no_rope_layer_interval": 2},
    "mixtral": {**_LLAMA, "intermediate_size": 128, "num_local_experts": 4},
    "qwen3_moe": {**_LLAMA, "moe_intermediate_size": 32, "num_experts": 6, "num_experts_per_tok": 3},
    "lfm2": {**_LLAMA, "layer_types": ["conv", "full_attention"], "block_multiple_of": 32},
    "qwen3_5_text": {**_LLAMA, **_DELTA, "head_dim": 32, "layer_types": ["linear_attention", "full_attention"]},
}
HYBRIDS = ["lfm2", "qwen3_5_text"]
VISION = {
    "gemma3": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
    "qwen3_5": {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64},
}


@functools.cache
def tiny_tokenizer():
    """Byte-level BPE that adds BOS, with a chat template that adds it too."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(CORPUS, trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def randomize(model, seed=0):
    """transformers starts norms at one and biases at zero, which would hide a graph that left them out."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith("weight")
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.15 + is_gain)
    return model.eval()


def save_causal(folder, model_type="llama", *, seed=0, **settings):
    """Save a checkpoint in `folder`, and return transformers' model as the reference."""
    from transformers import AutoConfig, AutoModelForCausalLM

    tokens = {"vocab_size": VOCABULARY_SIZE, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(model_type, **{**tokens, **CAUSAL[model_type], **settings})
    attention = {"attn_implementation": "eager"} if model_type == "gemma2" else {}  # the others leave its soft cap out
    model = randomize(AutoModelForCausalLM.from_config(config, **attention), seed)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return model


def save_multimodal(folder, model_type):
    """As `save_causal`, with the names and the further tensors and files that the published checkpoints have."""
    from safetensors.torch import load_file, save_file
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = {**CAUSAL[f"{model_type}_text"], "vocab_size": VOCABULARY_SIZE}
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=VISION[model_type])
    model = randomize(AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder, save_original_format=False)
    tiny_tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"do_resize": true, "size": {"height": 224, "width": 224}}')
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    if model_type == "gemma3":
        starts = {"language_model": "language_model.model", "vision_tower": "vision_tower.vision_model"}
        tensors = {re.sub(r"^model\.(\w+)", lambda m: starts.get(m[1], m[1]), name): x for name, x in tensors.items()}
    else:
        last = "model.language_model.layers.1."
        tensors |= {name.replace(last, "mtp.layers.0."): x.clone() for name, x in tensors.items() if last in name}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return model
