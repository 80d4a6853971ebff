"""prompt_lookup.compat, against mlx-lm itself."""

import gc
import inspect
import pickle
import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice, product
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx.utils import tree_map_with_path
from mlx_lm.models.cache import ArraysCache, RotatingKVCache, make_prompt_cache
from mlx_lm.sample_utils import make_logits_processors, make_sampler
from mlx_lm.tokenizer_utils import TokenizerWrapper
from mlx_lm.tuner.utils import linear_to_lora_layers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import prompt_lookup as pl
from fakes import Guessing
from families import KINDS, new_model, random_model
from prompt_lookup import compat
from prompt_lookup.runners.mlx_lm import drop_in as mlx_lm_steps
from prompt_lookup.runners.mlx_lm.plain import leaves
from prompt_lookup.runners.mlx_lm.version import SUPPORTED

pytestmark = pytest.mark.usefixtures("no_prior")
PROMPT = "<s>abcabcabc<e>abd"
every_kind = pytest.mark.parametrize("family", KINDS.values(), ids=KINDS)


@cache
def letters():
    names = ["<s>", "<e>", *"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"]
    library = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    library.decoder = decoders.ByteLevel()
    return TokenizerWrapper(
        PreTrainedTokenizerFast(tokenizer_object=library, bos_token="<s>", eos_token="<e>")
    )


def stream(library, model, prompt=PROMPT, n=24, **options):
    mx.random.seed(3)
    return list(library.stream_generate(model, letters(), prompt, n, **options))


def facts(responses):
    fields = "text", "token", "prompt_tokens", "generation_tokens", "finish_reason"
    return [[getattr(response, field) for field in fields] for response in responses]


@pytest.fixture
def foresight(monkeypatch):
    """Makes the drafter guess three of these tokens right, and then one wrong."""

    def install(responses):
        tokens = [response.token for response in responses]

        class Seer(pl.Drafter):
            n = 1

            def propose(self):
                return pl.Draft([*tokens[self.n : self.n + 3], 5])

            def on_step(self, step):
                self.n += len(step.tokens)

        monkeypatch.setattr(mlx_lm_steps.DrafterFactory, "new", lambda self: Seer())

    return install


def test_the_signatures_are_mlx_lm_s():
    for name in ("generate", "stream_generate"):
        ours, theirs = (inspect.signature(getattr(x, name)).parameters for x in (compat, mlx_lm))
        assert [(x.name, x.default) for x in ours.values()] == [
            (x.name, x.default) for x in theirs.values()
        ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "family, samples", [(KINDS["plain"], False), *((name, True) for name in KINDS.values())]
)
def test_the_responses_are_mlx_lm_s(family, samples, foresight):
    model, calls = random_model(family)[0], []
    options = {"logits_processors": make_logits_processors({1: -99}, 1.3)}
    if samples:
        options["sampler"] = lambda x: calls.append(1) or make_sampler(0.9, top_k=9)(x)
    theirs = stream(mlx_lm, model, **options)
    assert facts(stream(compat, model, **options)) == facts(theirs)
    foresight(theirs)
    calls.clear()
    ours = stream(compat, model, **options)
    assert facts(ours) == facts(theirs) and len(calls) == 25 * samples
    assert sum(response.from_draft for response in ours) >= 15
    for a, b in zip(ours, theirs, strict=True):
        assert mx.allclose(a.logprobs, b.logprobs, atol=2e-3)


def contents(prompt_cache):
    """What the next token would attend to, and each recurrent state."""
    for layer in leaves(prompt_cache):
        if type(layer) is ArraysCache:
            yield from layer.cache
        elif layer.offset:
            yield mx.array(layer.offset)
            for x in layer.keys_and_values():
                is_ring = type(layer) is RotatingKVCache
                yield layer._temporal_order(x)[:, :, 1 - layer.max_size :] if is_ring else x


def state_of(model):
    return pickle.dumps(model), [(type(x), x.training, *vars(x), *x) for x in model.modules()]


def random_calls(library, model, seed):
    """Make random calls on one cache, and yield all that the caller can see after each token."""
    rng, prompt_cache, streams, seen = random.Random(seed), make_prompt_cache(model), [], []
    mx.random.seed(seed)
    processors = make_logits_processors({1: -1.0}, 1.3)
    processors.append(lambda tokens, logits: seen.append(tokens.tolist()) or logits)
    for _ in range(7):
        if streams and rng.random() < 0.3:  # a stream that was left open, other turns ago
            responses = streams.pop(0)
        else:
            options = {
                "prompt_cache": prompt_cache if rng.random() < 0.8 else None,
                "sampler": rng.choice([None, make_sampler(0.8), make_sampler(1.0, top_k=5)]),
                "logits_processors": rng.choice([None, processors]),
                "prefill_step_size": rng.choice([3, 2048]),
                "prompt_progress_callback": lambda *progress: seen.append(progress),
            }
            prompt = rng.choice([list, mx.array, np.array])(
                rng.choices(range(2, 64), k=rng.choice([1, 2, 9]))
            )
            caller = rng.choice([library, library, mlx_lm])
            n = rng.choice([1, 7, 14])
            responses = caller.stream_generate(model, letters(), prompt, n, **options)
        for response in islice(responses, rng.choice([2, 4, 5, None])):
            yield (
                response,
                list(seen),
                [mx.array(x) for x in contents(prompt_cache) if x is not None],
            )
            seen.clear()
        if rng.random() < 0.5:
            streams.append(responses)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family, seed",
    [
        *product(KINDS.values(), range(2)),
        *zip(["gemma4_text", "falcon_h1", "qwen3_next", "gpt2"], [0, 1, 2, 0], strict=True),
    ],
)
def test_any_calls_leave_the_text_the_cache_and_the_model_as_mlx_lm_does(family, seed, monkeypatch):
    """Explore random sequences of calls and drafts, with mlx-lm's results as the reference."""
    model, rng = new_model(family)[0].train(), random.Random(seed)
    theirs, before = list(random_calls(mlx_lm, model, seed)), state_of(model)
    ours = []
    monkeypatch.setattr(Guessing, "is_resting", False)

    def guess(text):
        """Skip row 0's token, then guess some right tokens and perhaps a wrong one."""
        Guessing.is_resting = rng.random() < 0.4
        if Guessing.is_resting:
            return []
        coming = theirs[len(ours) + 1 :][: rng.choice([0, 1, 4, 4])]
        return [response.token for response, _, _ in coming] + [5] * rng.randrange(2)

    monkeypatch.setattr(mlx_lm_steps.DrafterFactory, "new", lambda self: Guessing(guess))
    for got, wanted in zip(random_calls(compat, model, seed), theirs, strict=True):
        ours.append(got[0])
        assert facts(got[:1]) == facts(wanted[:1]) and got[1] == wanted[1]
        assert mx.allclose(got[0].logprobs, wanted[0].logprobs, atol=2e-3)
        for a, b in zip(got[2], wanted[2], strict=True):
            assert a.shape == b.shape and mx.allclose(a, b, atol=2e-3, rtol=2e-3)
        assert state_of(model) == before
    assert any(response.from_draft for response in ours)


@pytest.mark.slow
@pytest.mark.parametrize("library", [mlx_lm, compat])
@pytest.mark.parametrize("family", [KINDS["plain"], KINDS["sliding"]])
def test_a_stream_goes_on_after_its_cache_was_used_in_mid_draft(family, library, foresight):
    model = random_model(family)[0]

    def turns(first, second):
        options = {"prompt_cache": make_prompt_cache(model)}
        options["logits_processors"] = make_logits_processors({1: -99})
        responses = first.stream_generate(model, letters(), PROMPT, 9, **options)
        begun = list(islice(responses, 2))
        return [*begun, *stream(second, model, [7], 2, **options), *responses]

    foresight(stream(mlx_lm, model, logits_processors=make_logits_processors({1: -99})))
    theirs, ours = turns(mlx_lm, mlx_lm), turns(compat, library)
    assert facts(ours) == facts(theirs)
    for a, b in zip(ours, theirs, strict=True):
        assert mx.allclose(a.logprobs, b.logprobs, atol=2e-3)


@pytest.mark.slow
@every_kind
def test_a_guess_that_overflows_leaves_no_trace_in_the_caller_s_cache(family, monkeypatch):
    model = new_model(family, tie_word_embeddings=False)[0]
    options = {"logits_processors": make_logits_processors({1: -99, 63: -99})}
    theirs = stream(mlx_lm, model, prompt_cache=make_prompt_cache(model), **options)
    embed = type(model.model.embed_tokens).__call__
    overflow = lambda self, x: mx.where(x[..., None] == 63, mx.nan, embed(self, x))  # noqa: E731
    monkeypatch.setattr(type(model.model.embed_tokens), "__call__", overflow)
    monkeypatch.setattr(mlx_lm_steps.DrafterFactory, "new", lambda self: Guessing(lambda _: [63]))
    ours = stream(compat, model, prompt_cache=make_prompt_cache(model), **options)
    assert facts(ours) == facts(theirs)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["phi3", "gpt2"])
def test_a_long_prompt_cache_is_not_copied(family, foresight):
    model, peaks = random_model(family, num_hidden_layers=8, n_layer=8, n_positions=9000)[0], []
    for library in (mlx_lm, compat, compat):
        prompt_cache = make_prompt_cache(model)
        model(mx.array([[2]]), cache=prompt_cache)
        for layer in prompt_cache:
            layer.update_and_fetch(*mx.random.normal((2, 1, layer.keys.shape[1], 8000, 16)))
        mx.eval([layer.state for layer in prompt_cache])
        gc.collect()
        others = mx.get_active_memory() - sum(layer.nbytes for layer in prompt_cache)
        mx.reset_peak_memory()
        foresight(stream(library, model, [7], 5, prompt_cache=prompt_cache))
        peaks.append(mx.get_peak_memory() - others)
    assert peaks[2] < 1.1 * peaks[0]


@every_kind
def test_logprobs_can_be_read_on_another_thread(family, foresight):
    model = random_model(family)[0]
    foresight(theirs := stream(mlx_lm, model))
    with ThreadPoolExecutor(1) as worker:
        ours = worker.submit(stream, compat, model).result()
        for a, b in zip(ours, theirs, strict=True):
            assert mx.allclose(a.logprobs, b.logprobs, atol=2e-3)


def test_the_wired_limit_is_put_back(monkeypatch):
    limits, generate_py = [7], sys.modules["mlx_lm.generate"]

    def set_limit(limit):
        limits.append(limit)
        return limits[-2]

    monkeypatch.setattr(mx, "set_wired_limit", set_limit)
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 10**9})
    monkeypatch.setattr(generate_py, "maybe_set_recommended_wired_limit", lambda: set_limit(10**9))
    monkeypatch.setattr("prompt_lookup.runners.weights.has_gpu", lambda: True)
    stream(compat, new_model("phi3")[0], n=2)
    assert limits == [7, 10**9, 7]


def test_dropout_in_training_mode_is_left_to_mlx_lm(caplog):
    model = new_model("phi3")[0]
    linear_to_lora_layers(model, 2, {"rank": 4, "scale": 20.0, "dropout": 0.5})
    model.update(tree_map_with_path(lambda k, w: w + 0.1 * ("lora_b" in k), model.parameters()))
    texts = []
    for is_training in (False, True):
        texts.append(facts(stream(compat, model.train(is_training))))
        assert texts[-1] == facts(stream(mlx_lm, model))
        assert ("Dropout in training mode" in caplog.text) == is_training
    assert texts[0] != texts[1]


def test_a_sharded_model_is_left_to_mlx_lm_or_refused(caplog):
    model = new_model("llama")[0]
    model.shard(mx.distributed.init())
    assert facts(stream(compat, model)) == facts(stream(mlx_lm, model))
    assert "A sharded model cannot be used with drafts" in caplog.text
    with pytest.raises(pl.InputError, match="sharded"):
        pl.from_mlx_lm(model, letters())


@pytest.mark.parametrize("version", ["0.31.3", "0.34.0"])
def test_an_unsupported_mlx_lm_is_named_and_generates_by_itself(version, monkeypatch, caplog):
    model = random_model("phi3")[0]
    monkeypatch.setattr(mlx_lm, "__version__", version)
    monkeypatch.setattr(mlx_lm_steps, "token_steps", None)
    assert facts(stream(compat, model)) == facts(stream(mlx_lm, model))
    assert f"mlx-lm {version} generates this without drafts" in caplog.text
    with pytest.raises(pl.InputError, match=f"mlx-lm {version}; run: pip install .mlx-lm>="):
        pl.from_mlx_lm(model, letters())
    assert f'"mlx-lm{SUPPORTED}"' in (Path(pl.__file__).parents[1] / "pyproject.toml").read_text()


def test_progress_a_draft_model_an_eos_and_no_limit(capsys):
    model, seen = random_model("phi3")[0], []
    stream(compat, model, prefill_step_size=5, prompt_progress_callback=lambda *x: seen.append(x))
    assert seen == [(0, 14), (5, 14), (10, 14), (13, 14), (14, 14)]
    assert facts(stream(compat, model, draft_model=model)) == facts(stream(mlx_lm, model))

    def ends(tokens, logits):
        return logits + 99 * (mx.arange(64) == 1) * (len(tokens) > 20)

    ours, theirs = (stream(x, model, n=-1, logits_processors=[ends]) for x in (compat, mlx_lm))
    assert facts(ours) == facts(theirs) and ours[-1].finish_reason == "stop"
    text = compat.generate(model, letters(), PROMPT, verbose=True, max_tokens=9)
    assert text == mlx_lm.generate(model, letters(), PROMPT, max_tokens=9)
    assert f"=\n{text}\n==========\nPrompt: 14 tokens" in capsys.readouterr().out


def test_what_cannot_go_with_guesses_goes_to_mlx_lm_with_one_note(caplog):
    model = random_model("phi3")[0]
    for _ in range(2):
        ours, theirs = (stream(library, model, max_kv_size=8) for library in (compat, mlx_lm))
        assert facts(ours) == facts(theirs)
    assert caplog.text.count("max_kv_size cannot be used with drafts") == 1


def test_a_model_is_freed_when_its_owner_drops_it():
    model = new_model("lfm2")[0]
    stream(compat, model, n=3)
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None


def test_the_first_layers_of_a_real_model_say_what_they_say_with_mlx_lm(smol):
    model, tokenizer = mlx_lm.load(str(smol), lazy=True)
    model.model.layers = model.model.layers[:2]  # MLX's own products are slow on a CPU
    model.set_dtype(mx.float32)
    prompt = "<|im_start|>one two one"
    ours, theirs = (list(x.stream_generate(model, tokenizer, prompt, 3)) for x in (compat, mlx_lm))
    assert facts(ours) == facts(theirs)


def test_a_draft_model_of_another_vocabulary_comes_from_load_draft_model(mistral):
    model = random_model("phi3")[0]
    small = pl.load_draft_model(mistral, letters())
    expected = facts(stream(mlx_lm, model))
    assert facts(stream(compat, model, draft_model=small)) == expected
    assert facts(stream(compat, model, draft_model=small, max_kv_size=999)) == expected


def test_a_draft_model_of_theirs_with_another_size_of_vocabulary_is_noted(mistral, caplog):
    model = random_model("phi3")[0]
    stream(compat, model, n=3, draft_model=mlx_lm.load(str(mistral))[0])
    assert "load_draft_model" in caplog.text
