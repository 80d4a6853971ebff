"""mlx-lm's models give mlx-lm's own greedy tokens, whatever is drafted."""

import json
import shutil
import sys
from copy import deepcopy
from functools import cache
from importlib import import_module

import mlx.core as mx
import mlx_lm
import pytest
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import ChunkedKVCache

from fakes import Guessing, generate
from folders import V2, edit_json
from prompt_lookup import AutoDrafter, PromptLookupDecoder, from_mlx_lm, load
from prompt_lookup.runners.mlx_lm.adapter import Adapter

PROMPT, LENGTH = [5, 9, 2, 7, 7, 1, 30, 4, 11, 8, 3], 40
SHARED = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "vocab_size": 64,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 512,
    "rope_theta": 1e4,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "gemma3_text": {"sliding_window": 6, "sliding_window_pattern": 2, "query_pre_attn_scalar": 16},
    "gpt_oss": EXPERTS | {"sliding_window": 6},
    "mixtral": EXPERTS,
    "phi3": {},
    "qwen3_next": {
        "full_attention_interval": 2,
        "linear_num_value_heads": 2,
        "linear_num_key_heads": 1,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_conv_kernel_dim": 4,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "decoder_sparse_step": 1,
        "shared_expert_intermediate_size": 32,
        "moe_intermediate_size": 32,
        "mlp_only_layers": [],
        "partial_rotary_factor": 0.5,
    },
}

pytestmark = pytest.mark.slow


@cache
def random_model(family, **changes):
    config = SHARED | FAMILIES[family] | {"model_type": family} | changes
    module = import_module(f"mlx_lm.models.{family}")
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(config))

    def redrawn(_, w):  # so that the context sways the pick
        return w if w.ndim == 1 else 0.3 * mx.random.normal(w.shape)

    model.update(tree_map_with_path(redrawn, model.parameters()))
    model.eval()
    return model, config


def its_own_tokens(model, prompt, n=LENGTH):
    return [int(token) for token, _ in generate_step(mx.array(prompt), model, max_tokens=n)]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("right", [0, 2, 5], ids=["wrong", "half right", "right"])
def test_drafts_do_not_change_the_reply(family, right):
    model, _ = random_model(family)
    text = PROMPT + its_own_tokens(model, PROMPT)
    assert len(set(text[len(PROMPT) :])) > 10

    def guess(seen):
        return [(t + (i >= right)) % 64 for i, t in enumerate(text[len(seen) :][:5])]

    decoder = PromptLookupDecoder(Adapter(model, frozenset()), Guessing(guess))
    steps = list(decoder.steps(PROMPT, LENGTH))
    assert PROMPT + [token for step in steps for token in step.tokens] == text
    assert len(steps) == 1 + -(-(LENGTH - 1) // (right + 1)) and steps[1].draft.tokens


@pytest.mark.parametrize("family", FAMILIES)
def test_a_decoder_or_its_copy_goes_on_or_back_to_any_later_prompt(family):
    model, _ = random_model(family)
    adapter = Adapter(model, frozenset())
    adapter.prefill_step, decoder = 4, PromptLookupDecoder(adapter, AutoDrafter(4))
    text = PROMPT + list(decoder.generate(PROMPT, 20))
    twin = deepcopy(decoder, {id(adapter): adapter})
    for user, prompt in [(twin, text + [1]), (decoder, text + [3, 3]), (decoder, text[:14] + [6])]:
        assert list(user.generate(prompt, 12)) == its_own_tokens(model, prompt, 12)
    assert decoder._last.cache.nbytes > 0


def test_a_cache_that_cannot_be_rewound_decodes_plainly_and_says_so(monkeypatch, caplog):
    model, _ = random_model("phi3")
    monkeypatch.setattr(
        type(model), "make_cache", lambda _: [ChunkedKVCache(999) for _ in "ab"], False
    )
    steps = list(PromptLookupDecoder(Adapter(model, frozenset()), AutoDrafter(4)).steps(PROMPT, 20))
    assert [step.tokens[0] for step in steps] == its_own_tokens(model, PROMPT, 20)
    assert "cannot be rewound" in caplog.text


@pytest.fixture
def phi(tmp_path):
    model, config = random_model("phi3", vocab_size=32768)
    mx.save_safetensors(str(tmp_path / "model"), dict(tree_flatten(model.parameters())))
    (tmp_path / "config.json").write_text(json.dumps(config))
    shutil.copy(V2, tmp_path / "tokenizer.model")
    edit_json(
        tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", add_bos_token=True
    )
    return tmp_path


def test_load_and_the_command_line_turn_to_mlx_lm(phi, ask, refused, monkeypatch):
    reply = ask("--model", phi, "--raw", "--prompt", "Hello")
    assert reply["tokens"] == its_own_tokens(mlx_lm.load(str(phi))[0], reply["prompt_ids"], 12)
    monkeypatch.setitem(sys.modules, "mlx_lm", None)
    assert "pip install mlx-lm" in refused("main", "--model", phi, "--prompt", "Hello")


def test_a_loaded_pair_is_wrapped_with_its_adapter(phi):
    from mlx_lm.tuner.utils import linear_to_lora_layers

    model, theirs = mlx_lm.load(str(phi))
    linear_to_lora_layers(model, 2, {"rank": 4, "scale": 20.0, "dropout": 0.5})
    model.update(tree_map_with_path(lambda k, w: w + 0.1 * ("lora_b" in k), model.parameters()))
    ours, tokenizer = from_mlx_lm(model, theirs)
    prompt = tokenizer.encode("Hello there")
    assert prompt == theirs.encode("Hello there") and ours.eos_ids == {2}
    tokens = generate(ours, prompt, 12, AutoDrafter(3))
    assert tokens == its_own_tokens(model, prompt, 12) != generate(load(phi)[0], prompt, 12)


def test_code_in_a_model_s_folder_is_never_run(phi, refused):
    (phi / "own.py").write_text(f"open({str(phi / 'ran')!r}, 'w')")
    edit_json(phi / "config.json", model_file="own.py")
    assert "never run" in refused("main", "--model", phi, "--prompt", "Hello")
    assert not (phi / "ran").exists()
