"""Tiny random BART and Marian checkpoints."""

from tests.checkpoints import VOCABULARY_SIZE, randomize, tiny_tokenizer
from tests.generation.helpers import edit_json

END = 2
_SHAPE = {
    "vocab_size": VOCABULARY_SIZE,
    "d_model": 32,
    "max_position_embeddings": 160,
    "encoder_layers": 2,
    "encoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_layers": 2,
    "decoder_attention_heads": 2,
    "decoder_ffn_dim": 40,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": END,
    "forced_eos_token_id": END,
}
_OWN = {
    "bart": {"decoder_start_token_id": END},
    "marian": {"decoder_start_token_id": 0, "scale_embedding": True, "activation_function": "swish"},
}


def save_bart(folder, model_type="bart", auto_class="AutoModelForSeq2SeqLM", **settings):
    """Save a checkpoint in `folder`, and return transformers' model as the reference."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **{**_SHAPE, **_OWN[model_type], **settings})
    model = randomize(getattr(transformers, auto_class).from_config(config))
    with torch.no_grad():
        if hasattr(model, "final_logits_bias"):
            model.final_logits_bias.normal_(0, 0.3, generator=torch.Generator().manual_seed(1))
        for stack in (model.model.encoder, model.model.decoder) if model_type == "marian" else ():
            stack.embed_positions.weight.copy_(stack.embed_positions.create_weight())
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return model


def save_marian(folder, source="en", target="de", **settings):
    model = save_bart(folder, "marian", **settings)
    edit_json(folder / "tokenizer_config.json", source_lang=source, target_lang=target)
    return model


def generated(model, source, **options):
    """What transformers generates, without the start and end tokens."""
    import torch

    tokens = model.generate(torch.tensor([source]), **options)[0, 1:].tolist()
    return tokens[: tokens.index(END)] if END in tokens else tokens
