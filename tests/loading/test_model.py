"""Logits equal transformers' and mlx-lm's, for every format and family, on both paths."""

import json
import shutil

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch
import transformers
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model

from by_the_book import mistral_by_the_book
from fakes import BACKENDS, generate, needs_kernels, rounds_bfloat16_inputs, tiny
from folders import IDS, edit_json, edit_weights, random_model, reference_logits, save, save_native
from prompt_lookup import Tokenizer, load
from prompt_lookup.core.logits import to_numpy

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "beta_fast": 4.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
    "original_max_position_embeddings": 16,  # so that 40 tokens reach where the scaling matters
}
ALTERNATING = {"sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"]}
FAMILIES = {
    "mistral v0.1": ("mistral", {"sliding_window": 8}),
    "mistral v0.3": ("mistral", {"sliding_window": None, "rope_theta": 1e6, "head_dim": 16}),
    "nemo": ("mistral", {"sliding_window": None, "hidden_size": 80, "head_dim": 16}),
    "heads of 128": ("mistral", {"sliding_window": 8, "head_dim": 128}),  # Metal fuses these
    "tied": ("mistral", {"tie_word_embeddings": True}),
    "ministral": ("ministral", ALTERNATING),
    "ministral 3": ("ministral3", {"rope_parameters": YARN, "max_position_embeddings": 256}),
    "devstral 2": (
        "ministral3",
        {"rope_parameters": YARN | {"mscale_all_dim": 0.0}, "max_position_embeddings": 256},
    ),
    "llama 3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "qwen2.5": ("qwen2", {"sliding_window": 8, "use_sliding_window": False, "head_dim": 16}),
    "qwen2.5 sliding": (
        "qwen2",
        {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 1, "head_dim": 16},
    ),
    "qwen3": ("qwen3", {}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "head_dim": 16}),
}


def logits(folder, backend, ids=IDS, dtype=None):
    """Compute the logits through the cache, in passes of several sizes."""
    model, _ = load(folder, dtype, pure_mlx=backend == "pure-mlx")
    cache, rows = model.make_cache(), []
    for part in (ids[:13], ids[13:14], ids[14:16], ids[16:]):
        rows.append(to_numpy(model(part, cache)))
        cache.keep(range(len(part)))
    return np.concatenate(rows)


def mlx_lm_logits(folder):
    return np.array(load_model(folder)[0](mx.array([IDS]))[0].astype(mx.float32))


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_matches_transformers_and_mlx_lm_loads_what_we_convert(tmp_path, command, name):
    family, settings = FAMILIES[name]
    model = random_model(family, **settings)
    source, target = save(model, tmp_path / "source"), tmp_path / "target"
    reference = reference_logits(model)
    assert_close(logits(source, "kernels"), reference)  # or in MLX, where there are none
    assert command("convert", "--hf-path", source, "--mlx-path", target).code == 0
    assert_close(logits(target, "pure-mlx"), reference)
    ignores_window = name in ("mistral v0.1", "heads of 128", "qwen2.5 sliding")
    rows = 8 if ignores_window else None
    assert_close(mlx_lm_logits(target)[:rows], reference[:rows])


@pytest.mark.slow
@pytest.mark.parametrize("form", ["sharded", "native", "npz", "both"])
def test_each_format_matches_transformers_before_and_after_conversion(tmp_path, command, form):
    model, source = random_model(sliding_window=8), tmp_path / "source"
    if form in ("sharded", "both"):
        save(model, source, max_shard_size="100KB")
        assert len(list(source.glob("model-*"))) > 1
    if form != "sharded":
        save_native(model, source, npz=form == "npz", sliding_window=8)
    assert command("convert", "--hf-path", source, "--mlx-path", tmp_path / "target").code == 0
    assert_close(logits(source, "kernels"), reference_logits(model))
    assert_close(logits(tmp_path / "target", "pure-mlx"), reference_logits(model))


@pytest.mark.parametrize(
    "family, settings, params",
    [
        ("mistral", {"sliding_window": None, "rope_theta": 1e6}, {}),
        ("ministral", ALTERNATING, {"sliding_window": [None, 8], "rope_theta": 1e4}),
        (
            *FAMILIES["ministral 3"],
            {
                "rope_theta": 1e6,
                "llama_4_scaling": {"beta": 0.1},
                "yarn": {
                    "factor": 16,
                    "original_max_position_embeddings": 16,
                    "beta": 4,
                    "alpha": 1,
                    "apply_scale": False,
                },
            },
        ),
    ],
)
def test_native_settings_are_understood(tmp_path, family, settings, params):
    model = random_model(family, **settings)
    assert_close(
        logits(save_native(model, tmp_path, **params), "pure-mlx"), reference_logits(model)
    )


def test_an_older_config_with_keys_missing_and_unknown_gives_the_same_logits(tmp_path):
    model = random_model(rope_theta=1e6, head_dim=16)
    save(model, tmp_path)
    dropped = ["rope_parameters", "head_dim", "sliding_window", "tie_word_embeddings"]
    edit_json(tmp_path / "config.json", dropped, rope_theta=1e6, rope_scaling=None, novelty=[1])
    buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": mx.ones(8)}
    edit_weights(tmp_path, lambda weights: weights | buffer)
    assert_close(logits(tmp_path, "pure-mlx"), reference_logits(model))
    assert load(tmp_path)[0].args.windows == (4096, 4096)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_model_is_taken_from_beside_a_vision_tower(tmp_path, prefix):
    family, settings = FAMILIES["ministral 3"]
    model = random_model(family, **settings, tie_word_embeddings=True)
    path = save(model, tmp_path) / "config.json"
    text_config = json.loads(path.read_text())
    path.write_text(json.dumps({"model_type": "mistral3", "text_config": text_config}))
    vision = {"vision_tower.ln_pre.weight": mx.ones(4), "multi_modal_projector.w": mx.ones(4)}
    edit_weights(tmp_path, lambda w: {k.replace("model.", prefix): w[k] for k in w} | vision)
    assert_close(logits(tmp_path, "pure-mlx"), reference_logits(model))


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("tied, bits, group", [(False, 4, 64), (True, 8, 32), (False, 3, 128)])
def test_what_we_quantize_gives_mlx_lm_s_logits(tmp_path, command, backend, tied, bits, group):
    model = random_model(tie_word_embeddings=tied, hidden_size=128)
    source, target = save(model, tmp_path / "source"), tmp_path / "target"
    flags = "-q", "--q-bits", bits, "--q-group-size", group
    assert command("convert", "--hf-path", source, "--mlx-path", target, *flags).code == 0
    assert np.abs(mlx_lm_logits(target) - reference_logits(model)).max() > 0.01
    assert_close(logits(target, backend), mlx_lm_logits(target))


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mode", ["affine", "mixed", "mxfp4"])
def test_what_mlx_lm_quantizes_gives_its_logits(tmp_path, backend, mode):
    from mlx_lm.utils import quantize_model, save_config, save_model

    source, target = save(random_model(), tmp_path / "source"), tmp_path / "target"

    def mixed(path, _):
        return {"bits": 8, "group_size": 32} if "down" in path else "embed" not in path

    options = {"mixed": {"quant_predicate": mixed}, "mxfp4": {"mode": "mxfp4"}}.get(mode, {})
    model, config = quantize_model(*load_model(source), None, None, **options)
    save_model(target, model)
    save_config(config, target / "config.json")
    shutil.copy(source / "tokenizer.model", target)
    assert_close(logits(target, backend), mlx_lm_logits(target))


def test_the_real_smollm2_matches_transformers(smol):
    def logits(backend, dtype=None):
        model = load(smol, dtype, pure_mlx=backend == "pure-mlx")[0]
        return to_numpy(model(ids, model.make_cache()))

    ids = Tokenizer(smol).encode("Name a colour.")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)
    reference = reference_logits(theirs, ids)
    del theirs
    np.testing.assert_allclose(logits("pure-mlx", "float32"), reference, atol=2e-3)
    mlx_error = np.abs(logits("pure-mlx") - reference).mean()  # in bfloat16
    assert 2e-3 < mlx_error < 0.5
    if not needs_kernels.args[0]:
        error = np.abs(logits("kernels") - reference).mean()
        assert error < (0.6 * mlx_error if rounds_bfloat16_inputs() else 1e-3)


@needs_kernels
def test_the_real_smollm2_gives_the_same_tokens_with_and_without_drafts(smol):
    from prompt_lookup.drafters.auto import AutoDrafter

    model, tokenizer = load(smol)
    prompt = tokenizer.encode_chat(["Tell me a story about a fox."])
    assert generate(model, prompt, 16, AutoDrafter(5)) == generate(model, prompt, 16)


def test_pure_mlx_keeps_quantized_layers_in_mlx(tmp_path, command, mistral):
    command("convert", "--hf-path", mistral, "--mlx-path", tmp_path, "-q")
    model, _ = load(tmp_path, pure_mlx=True)
    assert isinstance(model.target.lm_head, nn.QuantizedLinear)
    stored = sum(tensor.nbytes for _, tensor in tree_flatten(model.target.parameters()))
    assert stored < (mistral / "model.safetensors").stat().st_size / 6


def test_eos_is_any_id_that_any_source_names(copy):
    edit_json(copy / "config.json", eos_token_id=10)
    edit_json(copy / "generation_config.json", eos_token_id=[11, 12])
    assert load(copy)[0].eos_ids == {2, 10, 11, 12}


def test_qwen_s_documented_yarn_edit_lengthens_the_context(tmp_path):
    save(random_model("qwen2", head_dim=16, max_position_embeddings=16), tmp_path)
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    edit_json(tmp_path / "config.json", ["rope_parameters"], rope_theta=1e4, rope_scaling=yarn)
    assert load(tmp_path)[0].args.max_position_embeddings == 64
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(logits(tmp_path, "pure-mlx"), reference_logits(model))


@pytest.mark.parametrize("kept", ["lm_head", "both"])
def test_tied_weights_are_read_as_transformers_reads_them(tmp_path, kept):
    save(random_model(), tmp_path)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    edit_weights(tmp_path, lambda w: {k: w[k] for k in w if kept == "both" or "embed" not in k})
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(logits(tmp_path, "pure-mlx"), reference_logits(model))


@pytest.mark.parametrize("window", [None, 1, 3, 6, 7])
@pytest.mark.parametrize("options", [{}, {"qkv_bias": True, "qk_norm": True, "tied": True}])
def test_the_logits_are_those_of_the_textbook_s_mistral(window, options):
    model, text = tiny(window=window, **options), [3, 1, 4, 1, 5, 9, 2]
    expected, cache = mistral_by_the_book(model, text), model.make_cache()
    for start, end in [(0, 3), (3, 4), (4, 7)]:
        logits = to_numpy(model(text[start:end], cache))
        np.testing.assert_allclose(logits, expected[start:end], atol=2e-3)
        cache.keep(range(end - start))
