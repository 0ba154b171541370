"""LoRA adapters that peft makes for the tiny checkpoints."""

import warnings


def save_adapter(folder, base, auto_class="AutoModelForCausalLM", *, seed=0, loading=None, tokens=None, **settings):
    """Save an adapter whose trained tensors are all random, and return peft's model. `tokens` resizes the base."""
    import peft
    import torch
    import transformers

    torch.manual_seed(seed)
    model = getattr(transformers, auto_class).from_pretrained(base, dtype="float32", **loading or {})
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6, **settings}))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += torch.randn_like(parameter) * 0.1
        model.save_pretrained(folder)
    return model.eval()
