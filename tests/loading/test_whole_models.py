"""A model loads whole, stops where it should, and is never served from stale or foreign files."""

import json
import os

import pytest
import transformers

import prompt_lookup as pl
from folders import V1, edit_json, random_model, save
from prompt_lookup.engine.fingerprint import fingerprint
from prompt_lookup.loading.checkpoint import eos_ids
from prompt_lookup.runners.mlx_lm.context import context_of
from prompt_lookup.system.cache_folder import cache_path, fetch, store

CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant{{ '\n' }}"
)


def fine_tune(folder, family="mistral", **settings):
    """A tokenizer.model with two added control tokens, and an EOS that is neither of them."""
    (folder / "tokenizer.model").write_bytes(V1.read_bytes())
    (folder / "config.json").write_text(json.dumps({"model_type": family, "eos_token_id": 2}))
    controls = {0: "<unk>", 1: "<s>", 2: "</s>", 32000: "<|im_end|>", 32001: "<|im_start|>"}
    added = {i: {"content": x, "special": True, "normalized": False} for i, x in controls.items()}
    settings = {"chat_template": CHATML, "added_tokens_decoder": added} | settings
    settings |= {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"add_bos_token": True}))
    return pl.Tokenizer(folder)


@pytest.mark.parametrize(
    "ending, stops", [("<|im_end|>", {2, 32000}), (" <|im_end|>", {2, 32000}), ("<br>", {2})]
)
def test_the_token_that_ends_a_turn_in_the_template_stops_a_reply(tmp_path, ending, stops):
    tokenizer = fine_tune(tmp_path, chat_template=CHATML.replace("<|im_end|>", ending))
    assert eos_ids(tmp_path, tokenizer) == stops


@pytest.mark.parametrize("family", ["mistral", "llama"])
@pytest.mark.parametrize("legacy", [True, False])
def test_legacy_decides_the_space_after_a_control_token(tmp_path, family, legacy):
    ours = fine_tune(tmp_path, family, legacy=legacy)
    messages = [{"role": "user", "content": "Name a river."}]
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert ours.encode_chat(messages) == theirs.apply_chat_template(messages, return_dict=False)


@pytest.mark.parametrize("as_json", [False, True])
def test_a_raw_prompt_never_ends_in_the_eos(tmp_path, as_json):
    expected = fine_tune(tmp_path, "llama").encode("Once upon a")
    fine_tune(tmp_path, "llama", add_eos_token=True)
    if as_json:
        transformers.AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert pl.Tokenizer(tmp_path).encode("Once upon a") == expected and expected[0] == 1


@pytest.mark.parametrize(
    "family, kind, context",
    [("llama", "linear", 1024), ("llama", "dynamic", 1024), ("gemma3", "linear", 256)],
)
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_rope_factor_lengthens_the_context(family, kind, context, is_nested):
    text = {"max_position_embeddings": 256, "rope_scaling": {"type": kind, "factor": 4.0}}
    config = {"model_type": family} | ({"text_config": text} if is_nested else text)
    assert context_of(None, config) == context


def test_a_plain_copy_of_an_fp8_repo_loads(copy, ask):
    edit_json(copy / "config.json", quantization_config={"quant_method": "fp8"})
    assert ask("--model", copy, "-p", "Hi")["tokens"] == ask("-p", "Hi")["tokens"]


def test_a_conversion_quantizes_every_matrix_or_names_a_size_that_fits(tmp_path, command, refused):
    source = save(random_model(vocab_size=32768, hidden_size=96), tmp_path / "source")
    flags = "convert", "--hf-path", source, "--mlx-path", tmp_path / "target", "-q"
    assert "use --q-group-size 32" in refused(*flags)
    assert "MB, at 6.00 bits per weight" in command(*flags, "--q-group-size", 32).err


def test_work_is_never_stored_under_files_that_changed_after_loading(copy):
    model, _ = pl.load(copy, pure_mlx=True)
    edit_json(copy / "config.json", rope_theta=5.0)
    with pytest.raises(pl.InputError, match="changed while"):
        fingerprint(model, {})


def test_the_cache_folder_is_private_and_a_file_that_others_could_write_is_ignored(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = cache_path("kernels", 1) / "task"
    root = path.parents[2]
    root.mkdir()
    root.chmod(0o777)
    store(path, b"code")
    assert fetch(path) == b"code"
    assert not any(each.stat().st_mode & 0o077 for each in [root, *root.rglob("*")])
    os.chmod(path, 0o666)
    assert fetch(path) == b""


def test_all_calls_share_one_prior(mistral):
    assert pl.load_prior(pl.Tokenizer(mistral)) is pl.load_prior(pl.Tokenizer(mistral))
