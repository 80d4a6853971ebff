"""What a program that builds on the package can rely on."""

import ast
import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import mlx.core as mx
import numpy as np
import pytest

import prompt_lookup
from fakes import BACKENDS, Guessing, counting, generate, needs_kernels, saying, tiny
from folders import ROOT, V2
from prompt_lookup import (
    AutoDrafter,
    Draft,
    Drafter,
    InputError,
    NgramDrafter,
    PromptLookup,
    PromptLookupDecoder,
    Sampler,
    load,
    stream_text,
)

PROMPT = [1, 2, 3, 4, 5] * 4
OUR_FILES = re.compile(r"prompt_lookup|/(decoder|model)\.py$")


def test_the_hooks_hear_of_each_reply_and_each_pass():
    class Listening(Drafter):
        def __init__(self):  # with no call to super()
            self.heard = []

        def propose(self):
            return Draft([self.tokens[-1] + 1, 99][: self.pass_limits.depth])

        def on_start(self, history):
            self.heard.append(history)

        def on_step(self, step):
            assert step.seconds > 0 and self.tokens[-len(step.tokens) :] == step.tokens
            self.heard.append((step.draft.tokens, step.tokens, step.logits.shape))

    assert generate(counting(), [0], 5, drafter := Listening()) == [1, 2, 3, 4, 5]
    assert drafter.heard == [[0, 1], ([2, 99], [2, 3], (3, 100)), ([4], [4, 5], (2, 100))]


def test_appended_guesses_and_the_children_of_twins_are_checked():
    appended = Draft([2])
    appended.tokens += [3, 4]
    for draft in (appended, Draft([2, 2, 9, 3, 4], [0, 0, 1, 2, 4]), Draft(np.array([2, 3, 4]))):
        steps = PromptLookupDecoder(counting(), Guessing(lambda _, d=draft: d)).steps([0])
        assert [next(steps).tokens, next(steps).tokens] == [[1], [2, 3, 4, 5]]


@pytest.mark.parametrize("taken", [1, 2, 3])
def test_a_later_generation_ends_the_earlier_one(taken):
    decoder = PromptLookupDecoder(counting(), Guessing(lambda seen: [seen[-1] + 1]))
    earlier = decoder.generate([0], 10)
    assert [next(earlier) for _ in range(taken)] == [1, 2, 3][:taken]
    assert list(decoder.generate([50], 2)) == [51, 52]
    with pytest.raises(RuntimeError, match="later generation"):
        next(earlier)


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend, make, stride",
    [
        ("pure-mlx", PromptLookup, 37),
        ("pure-mlx", NgramDrafter, 127),
        pytest.param("kernels", lambda: AutoDrafter(5), 127, marks=needs_kernels),
    ],
)
def test_an_interrupt_at_any_line_leaves_the_decoder_usable(backend, make, stride):
    model, other = tiny(backend), PROMPT[:12] + [7, 1, 2]
    decoder, expected = PromptLookupDecoder(model, make()), generate(model, other, 6)
    for at in range(1, 10**5, stride):
        lines = iter(range(10**9))

        def interrupt(frame, event, _, lines=lines, at=at):
            if event == "line" and next(lines) == at:
                raise KeyboardInterrupt
            return interrupt if OUR_FILES.search(frame.f_code.co_filename) else None

        tracer = sys.gettrace()
        sys.settrace(interrupt)
        try:
            list(decoder.generate(PROMPT, 5))
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        assert list(decoder.generate(other, 6)) == expected
    assert at > 500


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_numpy_ids_work_and_decoders_share_a_model_across_threads(tmp_path, mistral, backend):
    model, _ = load(mistral, pure_mlx=backend == "pure-mlx")
    prompts = [np.array(PROMPT, np.uint16) + i for i in range(4)] + [list(np.array(PROMPT))]
    expected = [generate(model, [int(token) for token in prompt], 12) for prompt in prompts]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda p: generate(model, p, 12, AutoDrafter(4)), prompts)) == expected


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_copy_of_a_cache_goes_its_own_way(backend):
    model = tiny(backend)
    model(PROMPT, cache := model.make_cache())
    cache.keep(range(len(PROMPT)))
    before, twin = np.array(model([6], cache)), deepcopy(cache)
    np.testing.assert_array_equal(model([6], twin), before)
    twin.truncate(2)
    model([9, 9, 9], twin)
    twin.keep(range(3))
    np.testing.assert_array_equal(model([6], cache), before)
    assert cache.nbytes >= len(PROMPT) * 2 * 2 * 32 * 4


@pytest.mark.parametrize(
    "setting", [{"temp": -1}, {"temp": float("nan")}, {"top_p": 2}, {"top_k": 1.5}, {"seed": None}]
)
def test_the_sampler_refuses_what_the_flags_refuse(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        Sampler(**setting)


@pytest.mark.parametrize("limit, reason", [(3, "length"), (256, "stop")])
def test_only_the_last_piece_has_a_finish_reason(tokenizer, limit, reason):
    decoder = PromptLookupDecoder(saying(tokenizer, "a 🙂 b"))
    pieces, ids = list(stream_text(decoder, tokenizer, [1], limit)), tokenizer.encode("a 🙂 b")[1:]
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [reason]
    assert [token for piece in pieces for token in piece.tokens] == ids[:limit]
    assert "".join(piece.text for piece in pieces) == tokenizer.decode(ids[:limit])


def test_no_private_name_crosses_a_module():
    for path in (ROOT / "prompt_lookup").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("prompt_lookup"):
                names = {alias.name for alias in node.names} - {"__version__"}
                assert not any(name.startswith("_") for name in names), path


def test_a_program_that_imports_decoder_py_by_its_own_name_can_use_our_drafters():
    import decoder

    assert decoder.Draft is prompt_lookup.Draft
    mixed = decoder.PromptLookupDecoder(counting(), AutoDrafter(2))
    assert list(mixed.generate([0], 3)) == [1, 2, 3]


def write_version_1(folder):
    """A quantized folder as convert.py has written it from the start: mlx-lm's layout."""
    random, tensors = np.random.RandomState(0), {"model.norm.weight": mx.ones(64)}
    inner = [f"self_attn.{x}_proj" for x in "qkvo"] + [
        f"mlp.{x}_proj" for x in ("gate", "up", "down")
    ]
    for name in ["model.embed_tokens", "lm_head", *(f"model.layers.0.{x}" for x in inner)]:
        rows = 64 if "layers" in name else 32768
        tensors[f"{name}.weight"] = mx.array(random.randint(2**32, size=(rows, 8), dtype=np.uint32))
        tensors[f"{name}.scales"] = scales = mx.array(random.uniform(0.02, 0.04, (rows, 1)))
        tensors[f"{name}.biases"] = -7.5 * scales
    for name in ("input_layernorm", "post_attention_layernorm"):
        tensors[f"model.layers.0.{name}.weight"] = mx.ones(64)
    mx.save_safetensors(str(folder / "model"), tensors, {"format": "mlx"})
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    shutil.copy(ROOT / "tests" / "support" / "version_1_config.json", folder / "config.json")
    shutil.copy(V2, folder / "tokenizer.model")


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags, tokens",
    [
        ([], [11511, 19875, 2320, 5298, 7721, 5985, 14509, 1152, 24579, 25500, 11406, 3886]),
        (
            ["--temp", 0.7, "--top-k", 20, "--seed", 5],
            [4073, 9193, 8049, 9039, 12051, 10964, 31274, 30692, 16125, 5298, 29034, 27034],
        ),
    ],
)
def test_a_folder_of_format_version_1_gives_the_tokens_that_it_gave(tmp_path, ask, flags, tokens):
    write_version_1(tmp_path)
    for path in ([], ["--pure-mlx"]):
        assert ask("--model", tmp_path, "--prompt", "Hello", *flags, *path)["tokens"] == tokens
