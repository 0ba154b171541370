"""What the tests of generation share: the reference's answers, and models that say what they are told to."""

import functools
import json

import numpy as np

from modelyard import build_pipeline
from modelyard.generation import Engine
from tests.checkpoints import CORPUS, VOCABULARY_SIZE

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
EOS = 2


def load(model, **keywords):
    return build_pipeline("text-generation", model, **{"device": "cpu", "threads": 1, **keywords})


def edit_json(path, *, drop=(), **changes):
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps({**kept, **changes}))


def edit_weights(folder, change):
    """Have `change` edit the checkpoint's tensors, which it gets as a dict of arrays."""
    from safetensors.numpy import load_file, save_file

    tensors = {name: array.copy() for name, array in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(7, VOCABULARY_SIZE, count).tolist()


def reference_model(source):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(source, dtype="float32").eval()


def reference_logits(model, ids):
    import torch

    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def reference_output(model, ids, **options):
    import torch

    inputs = torch.tensor([ids])
    return model.generate(inputs, attention_mask=torch.ones_like(inputs), pad_token_id=0, **options)


def reference_tokens(model, ids, **options):
    """transformers' continuation, without its end token."""
    ends = options.get("eos_token_id", model.generation_config.eos_token_id)
    return before_end(reference_output(model, ids, **options)[0, len(ids) :].tolist(), ends)


def before_end(tokens, ends):
    ends = ends if isinstance(ends, list) else [ends]
    return tokens[: next((place for place, token in enumerate(tokens) if token in ends), None)]


def kl_divergence(logits, other_logits):
    """In nats, averaged over positions."""
    import torch

    log_p, log_q = (torch.from_numpy(each).log_softmax(-1) for each in (logits, other_logits))
    return float((log_p.exp() * (log_p - log_q)).sum(-1).mean())


def streamed(pipe, prompt, **options):
    """The deltas of a stream, after checking that it adds up to the plain result."""
    chunks = list(pipe.stream_generate(prompt, **options))
    deltas = [chunk.pop("delta") for chunk in chunks]
    assert [chunk["text"] for chunk in chunks] == ["".join(deltas[: n + 1]) for n in range(len(deltas))]
    assert chunks[-1] == pipe(prompt, **options)
    return deltas


class ScriptedDecoder:
    """Answers every prompt with `script`, and then with its last entry for ever. An exception in it is raised."""

    def __init__(self, script, vocabulary_size=VOCABULARY_SIZE):
        self.script = script
        self.vocabulary_size = vocabulary_size
        self.before_step = lambda: None
        self.steps = 0

    def open(self, contexts):
        return [{"said": 0} for _ in contexts]

    def fork(self, slot):
        return dict(slot)

    def rewind(self, slot, count):
        slot["said"] -= count

    def release(self, slot):
        pass

    def reset(self):
        pass

    def step(self, feeds):
        self.before_step()
        self.steps += 1
        slots = [feed.slot for feed in feeds for _ in range(feed.logit_count)]
        logits = np.zeros((len(slots), self.vocabulary_size), np.float32)
        for row, slot in zip(logits, slots, strict=True):
            entry = self.script[min(slot["said"], len(self.script) - 1)]
            if isinstance(entry, BaseException):
                raise entry
            row[entry] = 50
            slot["said"] += 1
        return logits


def dictate(pipe, script):
    """Put a scripted decoder in the place of the pipeline's graph."""
    decoder = ScriptedDecoder(script, pipe.model.vocabulary_size)
    pipe.model.engine = Engine(decoder)
    return decoder


@functools.cache
def sentencepiece_backend():
    """Llama 2's kind of tokenizer: a mark for spaces, which decoding drops at the start, and bytes as a fallback."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    backend = Tokenizer(models.BPE(byte_fallback=True, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY_SIZE, special_tokens=reserved, show_progress=False)
    backend.train_from_iterator(CORPUS, trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    state = json.loads(backend.to_str())
    del state["added_tokens"][3:]  # the bytes stay in the vocabulary, and are not special
    return Tokenizer.from_str(json.dumps(state))


def row_error():
    """How much larger the error of a portable graph's integer rows is here. On x86 without VNNI they lose a bit."""
    from numpy._core._multiarray_umath import __cpu_features__ as features

    return 2 if features["AVX2"] and not features["AVX512VNNI"] else 1
