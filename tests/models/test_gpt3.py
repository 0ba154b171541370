import shutil

import numpy as np
import pytest

from modelyard import build_pipeline
from modelyard.errors import ModelError
from tests.checkpoints import randomize, save_causal
from tests.generation.helpers import dictate, edit_json, load, random_tokens, reference_logits, streamed
from tests.gpt3_checkpoints import CHINESE, chinese_tokenizer, modelscope_gpt3, save_gpt3, write_json

SHARD = "model/mp_rank_{:02}_model_states.pt"
TOKENS = random_tokens(40)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return save_causal(tmp_path_factory.mktemp("gpt2"), "gpt2")


def saved(folder, gpt2, shards=None, **settings):
    save_gpt3(folder, gpt2, shards, **settings)
    chinese_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize("layout", ["one file", "megatron", "megatron without fusion"])
def test_logits_equal_those_of_modelscope_s_own_classes(tmp_path, layout):
    import torch

    sizes = {"vocab_size": 384, "hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
    with modelscope_gpt3() as theirs, torch.no_grad():
        config = theirs.configuration.GPT3Config(**sizes, bias_gelu_fusion="without" not in layout)
        ids = torch.tensor([TOKENS])
        if layout == "one file":
            model = randomize(theirs.backbone.GPT3Model(config))
            expected = model(ids).logits[0]
            state = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
            torch.save({"state_dict": state}, tmp_path / "pytorch_model.bin")
        else:
            model = randomize(theirs.distributed_gpt3.GPT3Model(config))
            mask, positions = model.build_attention_mask_and_position_ids(ids)
            expected = model.language_model(ids, positions, mask)[:, 0] @ model.word_embeddings_weight().T
            (tmp_path / "model").mkdir()
            torch.save(model.state_dict(), tmp_path / SHARD.format(0))
    config.to_json_file(tmp_path / "config.json", use_diff=False)
    chinese_tokenizer().save(str(tmp_path / "tokenizer.json"))
    np.testing.assert_allclose(load(tmp_path).model.logits(TOKENS), expected.numpy(), atol=2e-5)


@pytest.mark.parametrize("shards", [1, 2, 4])
def test_shards_are_joined_and_survive_saving_and_exporting(gpt2, tmp_path, shards):
    pipe = load(saved(tmp_path / "source", gpt2, shards))
    pipe.save_pretrained(tmp_path / "saved")
    pipe.export(tmp_path / "exported")
    for each in (pipe, load(tmp_path / "saved"), load(tmp_path / "exported")):
        np.testing.assert_allclose(each.model.logits(TOKENS), reference_logits(gpt2, TOKENS), atol=2e-5)


def change_shard(folder, change):
    import torch

    state = torch.load(folder / SHARD.format(1))
    change(state["module"])
    torch.save(state, folder / SHARD.format(1))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / SHARD.format(1)).unlink(), "Is a shard missing"),
        (lambda folder: (folder / SHARD.format(0)).unlink(), "numbered from 00"),
        (lambda folder: (folder / SHARD.format(1)).write_bytes(b"PK"), "damaged"),
        (lambda folder: shutil.rmtree(folder / "model"), "has no weights"),
        (lambda folder: change_shard(folder, dict.popitem), "different models"),
        (lambda folder: edit_json(folder / "config.json", num_hidden_layers=1), "no place for"),
        (lambda folder: edit_json(folder / "config.json", apply_residual_connection_post_layernorm=True), "residual"),
        (lambda folder: write_json(folder / "configuration.json", {"megatron": {"world_size": "two"}}), "world_size"),
        (
            lambda folder: write_json(
                folder / "configuration.json", {"megatron": {"checkpoint_tensor_model_parallel_size": 4}}
            ),
            "has 2 shard.* which is 4",
        ),
    ],
)
def test_a_checkpoint_that_does_not_add_up_is_refused(gpt2, tmp_path, damage, message):
    damage(saved(tmp_path, gpt2, 2))
    with pytest.raises(ModelError, match=message):
        load(tmp_path)


def scripted(pipe, tokens):
    dictate(pipe, tokens)
    return pipe


def test_gpt3_generation_cuts_with_jieba_and_ends_at_either_end_token(gpt2, tmp_path):
    pipe = build_pipeline("text-generation", saved(tmp_path, gpt2, 1, tokens_to_generate=5), type="gpt3-generation")
    tokens = pipe.tokenizer.tokenize(CHINESE[0])
    assert tokens != chinese_tokenizer().encode(CHINESE[0]).ids
    assert pipe(CHINESE[0], min_new_tokens=5)["usage"]["total_tokens"] == len(tokens) + 5
    for end in ("<sep>", "<|endoftext|>"):
        result = scripted(pipe, [*tokens, chinese_tokenizer().token_to_id(end), 9])("你好", max_new_tokens=99)
        assert (result["text"], result["token_ids"], result["finish_reason"]) == (CHINESE[0], tokens, "stop")


def test_a_small_checkpoint_continues_bert_s_word_pieces(gpt2, tmp_path):
    save_gpt3(tmp_path, gpt2, eod_id=3)
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "你", "好", "，", "fox", "##es", "run"]
    (tmp_path / "vocab.txt").write_text("\n".join(pieces), encoding="utf-8")
    pipe = build_pipeline("text-generation", tmp_path, type="gpt3-generation")
    assert pipe.preprocessor("你好 Foxes")["input_ids"].tolist() == [[2, 5, 6, 8, 9]]
    assert "".join(streamed(scripted(pipe, [6, 7, 5, 8, 9, 10, 3]), "你")) == "好，你 foxes run"
