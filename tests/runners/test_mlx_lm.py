"""Behaviour that is specific to mlx-lm's models. test_caches.py covers what all models share."""

import io
import sys
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm.models import cache as caches

from fakes import Guessing, Watched, generate
from families import (
    FAMILIES,
    its_own_tokens,
    new_model,
    random_model,
    runner,
    wrapped,
    write_folder,
)
from folders import edit_json
from prompt_lookup import AutoDrafter, Drafter, PromptLookupDecoder, from_mlx_lm, load
from prompt_lookup.loading.checkpoint import set_dtype
from prompt_lookup.runners.mlx_lm import hooks, layers
from prompt_lookup.runners.mlx_lm.context import context_of

PROMPT = [5, 9, 2, 7, 7, 1, 30, 4, 11, 8, 3]


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "gpt2"])
@pytest.mark.parametrize("form", ["bfloat16", "float16", "4 bits"])  # the others have float32
def test_the_check_at_load_raises_no_false_alarm(family, form, caplog):
    model, _ = new_model(family)
    set_dtype(model, "bfloat16" if form == "4 bits" else form)
    # On the CPU, MLX runs experts in 16 bits only if they are quantized.
    wanted = "" if form == "4 bits" else "Switch"
    nn.quantize(model, 32, 4, class_predicate=lambda _, x: can_quantize(x, wanted))
    features = wrapped(model).features
    assert features["drafts"] and features["shared_passes"] and not caplog.records


def can_quantize(module, name):
    fits = hasattr(module, "to_quantized") and module.weight.shape[-1] % 32 == 0
    return fits and name in type(module).__name__


def falls_back(model, caplog):
    """Return the fallback model, after checking that it is correct and logged one note."""
    ours = wrapped(model)
    assert generate(ours, PROMPT, 20, AutoDrafter(4)) == its_own_tokens(model, PROMPT, 20)
    assert len(caplog.records) == 1
    return [name for name, has in ours.features.items() if has]


def test_a_model_with_learnt_positions_keeps_to_chains(caplog):
    assert falls_back(new_model("gpt2")[0], caplog) == ["drafts"]


def test_a_cache_that_cannot_be_rewound_decodes_plainly(monkeypatch, caplog):
    model, _ = new_model("phi3")
    chunked = [caches.ChunkedKVCache] * 2
    monkeypatch.setattr(type(model), "make_cache", lambda _: [k(999) for k in chunked], False)
    assert falls_back(model, caplog) == [] and "cannot be rewound" in caplog.text


def test_a_wrong_rewind_is_found_at_load(monkeypatch, caplog):
    keep = layers.StateLayer.keep

    def keep_all(layer, rows):
        layer._after[len(rows)] = layer._after[max(layer._after)]
        keep(layer, rows)

    monkeypatch.setattr(layers.StateLayer, "keep", keep_all)
    assert falls_back(new_model("lfm2")[0], caplog) == []


def test_changed_insides_of_mlx_lm_are_found_at_load(monkeypatch, caplog):
    monkeypatch.setattr(hooks, "caches", None)
    assert falls_back(new_model("lfm2")[0], caplog) == []


@pytest.mark.parametrize("family", ["qwen3_next", "lfm2", "falcon_h1"])
def test_a_rejection_reads_no_weight_matrix_again(family, monkeypatch):
    calls, multiply = [], nn.Linear.__call__
    model, counts = runner(family), []
    monkeypatch.setattr(nn.Linear, "__call__", lambda *args: calls.append(1) or multiply(*args))
    for _ in PromptLookupDecoder(model, Guessing(lambda _: [0, 0, 0])).steps(PROMPT, 10):
        counts.append(len(calls))
        calls.clear()
    assert len(set(counts[1:])) == 1  # the first is the prompt's


@pytest.mark.parametrize("family", ["gemma3_text", "lfm2"])
def test_the_hooked_model_still_serves_mlx_lm_itself_on_another_thread(family):
    ours, expected = runner(family), its_own_tokens(new_model(family)[0], PROMPT, 15)

    def one_by_one():
        cache, text = ours.target.inner.make_cache(), list(PROMPT)
        fed = text
        for _ in range(15):
            text += (
                fed := [ours.target.inner(mx.array([fed]), cache=cache)[0, -1].argmax().item()]
            )
        return text[len(PROMPT) :]

    with ThreadPoolExecutor(1) as pool:
        theirs = pool.submit(one_by_one)
        assert generate(ours, PROMPT, 15, AutoDrafter(5)) == theirs.result() == expected


@pytest.mark.slow
def test_a_sliding_layer_stores_and_attends_to_little_more_than_its_window(monkeypatch):
    model, _ = random_model("gemma3_text", sliding_window=128)
    ours, prompt = (
        Watched(wrapped(model)),
        np.random.default_rng(0).integers(64, size=2048).tolist(),
    )
    widths, attend = [], mx.fast.scaled_dot_product_attention

    def noting(queries, keys, *rest, **options):
        widths.append(keys.shape[2])
        return attend(queries, keys, *rest, **options)

    expected = its_own_tokens(model, prompt, 60, prompt_cache=(theirs := model.make_cache()))
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", noting)
    decoder = PromptLookupDecoder(ours, Drafter())
    assert list(decoder.generate(prompt, 60)) == expected
    assert ours.rows == [2048] + [1] * 59 and max(widths[:4]) < 512 + 128 and widths[-2] == 128
    assert decoder.last_cache.last.cache.nbytes < 1.3 * sum(layer.nbytes for layer in theirs)


def test_layers_that_keep_no_cache_see_only_the_last_token_of_a_prompt():
    model, _ = new_model("gemma4_text")
    ours, mlp, rows = wrapped(model), model.layers[-1].mlp, []

    class Noting(type(mlp)):
        def __call__(self, x):
            rows.append(super().__call__(x))
            return rows[-1]

    def was_computed(x):
        mx.export_to_dot(graph := io.StringIO(), x)
        return "->" not in graph.getvalue()

    mlp.__class__ = Noting
    generate(ours, PROMPT, 1)
    assert sum(x.shape[1] for x in rows if was_computed(x)) == 1


def test_a_context_that_is_unstated_is_the_family_s_real_one():
    config = {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}}
    assert context_of(random_model("gemma3_text")[0], config) == 131072


def test_a_dtype_leaves_the_tensors_that_must_stay_exact():
    model, _ = new_model("qwen3_next")
    type(model).cast_predicate = staticmethod(lambda name: not name.endswith("A_log"))
    set_dtype(model, "bfloat16")
    del type(model).cast_predicate
    exact = {name for name, x in tree_flatten(model.parameters()) if x.dtype == mx.float32}
    assert exact == {"model.layers.0.linear_attn.A_log"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [{"attention_bias": True}, {"rope_scaling": {"type": "linear", "factor": 4.0}}]
)
def test_a_variant_of_llama_goes_to_mlx_lm_unless_that_would_ignore_it(tmp_path, change, refused):
    bias = change.get("attention_bias", False)
    edit_json(write_folder(tmp_path, "llama", attention_bias=bias) / "config.json", **change)
    theirs = mlx_lm.load(str(tmp_path))[0]
    assert generate(load(tmp_path)[0], PROMPT, 8) == its_own_tokens(theirs, PROMPT, 8)
    edit_json(tmp_path / "config.json", hidden_act="gelu")
    assert "here and in mlx-lm" in refused("main", "--model", tmp_path, "--prompt", "Hi")


@pytest.fixture
def phi(tmp_path):
    return write_folder(tmp_path, "phi3")


@pytest.mark.slow
def test_load_and_the_command_line_turn_to_mlx_lm(phi, ask, refused, monkeypatch):
    reply = ask("--model", phi, "--raw", "--prompt", "Hello")
    assert reply["tokens"] == its_own_tokens(mlx_lm.load(str(phi))[0], reply["prompt_ids"], 12)
    monkeypatch.setattr(mlx_lm, "__version__", "0.31.3")
    assert "mlx-lm 0.31.3; run: pip" in refused("main", "--model", phi, "--prompt", "Hello")
    monkeypatch.setitem(sys.modules, "mlx_lm", None)
    assert "pip install mlx-lm" in refused("main", "--model", phi, "--prompt", "Hello")


@pytest.mark.slow
def test_a_loaded_pair_is_wrapped_with_its_adapter(phi):
    from mlx_lm.tuner.utils import linear_to_lora_layers

    model, theirs = mlx_lm.load(str(phi))
    linear_to_lora_layers(model, 2, {"rank": 4, "scale": 20.0, "dropout": 0.5})
    model.update(tree_map_with_path(lambda k, w: w + 0.1 * ("lora_b" in k), model.parameters()))
    ours, tokenizer = from_mlx_lm(model, theirs)
    prompt = tokenizer.encode("Hello there")
    assert prompt == theirs.encode("Hello there") and ours.eos_ids == {2}
    tokens = generate(ours, prompt, 12, AutoDrafter(3))
    assert all(x.training for x in model.modules() if isinstance(x, nn.Dropout))
    assert tokens == its_own_tokens(model.eval(), prompt, 12) != generate(load(phi)[0], prompt, 12)


def test_code_in_a_model_s_folder_is_never_run(phi, refused):
    (phi / "own.py").write_text(f"open({str(phi / 'ran')!r}, 'w')")
    edit_json(phi / "config.json", model_file="own.py")
    assert "never run" in refused("main", "--model", phi, "--prompt", "Hello")
    assert not (phi / "ran").exists()
