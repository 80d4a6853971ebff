"""prompt_lookup.compat, against mlx-lm itself."""

import gc
import inspect
import weakref
from copy import deepcopy
from functools import cache
from itertools import islice

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.sample_utils import make_logits_processors, make_sampler
from mlx_lm.tokenizer_utils import TokenizerWrapper
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import prompt_lookup as pl
from families import KINDS, new_model, random_model
from prompt_lookup import compat
from prompt_lookup.runners.mlx_lm import drop_in as mlx_lm_steps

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
    assert facts(ours) == facts(theirs) and len(calls) == 24 * samples
    assert sum(response.from_draft for response in ours) >= 15
    for a, b in zip(ours, theirs, strict=True):
        assert mx.allclose(a.logprobs, b.logprobs, atol=2e-3)


@pytest.mark.slow
@every_kind
@pytest.mark.parametrize("first, stop_after", [([7], 1), (PROMPT, 3), ([7], 8), (PROMPT, None)])
def test_the_two_take_turns_on_one_prompt_cache(family, first, stop_after, foresight):
    model, never_ends = random_model(family)[0], make_logits_processors({1: -99})
    theirs, shared = make_prompt_cache(model), make_prompt_cache(model)
    for library, prompt in ((compat, first), (mlx_lm, [9]), (compat, "xyz"), (mlx_lm, "pq")):

        def turn(library, cache, n):
            options = {"prompt_cache": cache, "logits_processors": never_ends}
            return list(islice(library.stream_generate(model, letters(), prompt, 12, **options), n))  # noqa: B023

        foresight(turn(mlx_lm, deepcopy(theirs), None))
        wanted, got = turn(mlx_lm, theirs, stop_after), turn(library, shared, stop_after)
        assert facts(got) == facts(wanted)
        assert mx.allclose(got[0].logprobs, wanted[0].logprobs, atol=2e-3)
        assert [getattr(x, "offset", 0) for x in shared] == [
            getattr(x, "offset", 0) for x in theirs
        ]


def test_progress_a_draft_model_an_eos_and_no_limit(capsys):
    model, seen = random_model("phi3")[0], []
    stream(compat, model, prefill_step_size=5, prompt_progress_callback=lambda *x: seen.append(x))
    assert seen == [(0, 14), (5, 14), (10, 14), (14, 14)]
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
    assert caplog.text.count("max_kv_size cannot go with guesses") == 1


def test_a_model_is_freed_when_its_owner_drops_it():
    model = new_model("lfm2")[0]
    stream(compat, model, n=3)
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None


@pytest.mark.slow
def test_a_real_model_says_what_it_says_with_mlx_lm(smol):
    model, tokenizer = mlx_lm.load(str(smol))
    model.set_dtype(mx.float32)
    prompt = "<|im_start|>one two one"
    ours, theirs = (list(x.stream_generate(model, tokenizer, prompt, 3)) for x in (compat, mlx_lm))
    assert facts(ours) == facts(theirs)
