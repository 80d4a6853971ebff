"""What every kind of cache does, on every back end. Rows and passes count, as well as tokens."""

import random
from copy import deepcopy
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from fakes import Guessing, Watched, engine_for, finish, generate, needs_kernels, run_alone, tiny
from families import FAMILIES, KINDS, its_own_tokens, runner
from prompt_lookup import AutoDrafter, Draft, Drafter, ModelDrafter, PromptLookupDecoder
from prompt_lookup.core.caches import copy_of_prefix
from prompt_lookup.core.runner import Runner, Traits
from prompt_lookup.engine.prompt_store import PromptStore
from prompt_lookup.engine.request import Request
from prompt_lookup.runners.caches import PortableKVCache
from prompt_lookup.system.files import stamps_of

OTHERS = [name for name in FAMILIES if name not in (*KINDS.values(), "gpt2")]
MODELS = ["ours", pytest.param("our kernels", marks=needs_kernels), *KINDS.values()]
PROMPT = [5, 9, 2, 7, 7, 1, 30, 4, 11, 8, 3]
LONG = np.random.default_rng(0).integers(64, size=300).tolist()


@cache
def model_called(name):
    if name in FAMILIES:
        return runner(name)
    model = tiny("kernels" if name == "our kernels" else "pure-mlx", window=9, vocab=64)
    if name == "ours":
        model.cache_type = PortableKVCache
    return Runner(model)


@pytest.fixture(params=MODELS)
def model(request):
    return Watched(model_called(request.param))


def plainly(model, prompt, n):
    """Decode without drafts. An mlx-lm model is decoded by mlx-lm's own code."""
    if hasattr(model.target, "inner"):
        return its_own_tokens(model.target.inner, prompt, n)
    return generate(model.model, prompt, n)


@pytest.mark.slow
@pytest.mark.parametrize("right", [0, 2, 5], ids=["wrong", "half right", "right"])
def test_a_pass_feeds_the_last_token_and_the_guesses_and_nothing_else(model, right):
    text = PROMPT + plainly(model, PROMPT, 31)
    assert len(set(text[len(PROMPT) :])) > 8

    def guess(seen):
        return [(t + (i >= right)) % 64 for i, t in enumerate(text[len(seen) :][:5])]

    steps = list(PromptLookupDecoder(model, Guessing(guess)).steps(PROMPT, 31))
    assert PROMPT + [token for step in steps for token in step.tokens] == text
    assert len(steps) == 1 + 30 // (right + 1) and len(steps[1].draft.tokens) == 5
    assert model.rows == [len(PROMPT), *(1 + len(step.draft.tokens) for step in steps[1:])]


@pytest.mark.slow
def test_a_tree_is_followed_down_its_last_branch_unless_the_model_is_recurrent(model):
    text = PROMPT + plainly(model, PROMPT, 31)

    def guess(seen):
        a, b = (text + [0, 0])[len(seen) :][:2]
        return Draft([(a + 1) % 64, b, a, (b + 1) % 64, b], [0, 1, 0, 3, 3])

    assert PROMPT + generate(model, PROMPT, 31, Guessing(guess)) == text
    assert model.takes_trees != getattr(model.target, "is_recurrent", False)
    assert len(model.rows) == (11 if model.takes_trees else 31)


def test_a_pass_that_is_never_kept_leaves_no_trace(model):
    model(PROMPT, cache := model.make_cache())
    cache.keep(range(len(PROMPT)))
    before = np.array(model([6], cache))
    model([1, 2, 3], cache)
    np.testing.assert_array_equal(model([6], cache), before)


@pytest.mark.slow
def test_a_decoder_or_its_copy_goes_on_or_back_to_any_later_prompt(model):
    model.prefill_step = 4
    decoder = PromptLookupDecoder(model, AutoDrafter(4))
    text = PROMPT + list(decoder.generate(PROMPT, 20))
    twin = deepcopy(decoder, {id(model): model})
    for user, prompt in [(twin, text + [1]), (decoder, text + [3, 3]), (decoder, text[:14] + [6])]:
        assert list(user.generate(prompt, 8)) == plainly(model, prompt, 8)


def test_a_copy_of_a_prefix_is_small_and_leaves_the_original_alone(model):
    decoder = PromptLookupDecoder(model, Drafter())
    list(decoder.generate(LONG * 2, 1))
    cache = decoder.last_cache.last.cache
    before, twin = np.array(model([6], cache)), copy_of_prefix(cache, model, 10, 20)
    model([9, 9, 9], twin)
    twin.keep(range(3))
    np.testing.assert_array_equal(model([6], cache), before)
    assert twin.nbytes < 0.5 * cache.nbytes


@pytest.mark.slow
def test_a_next_turn_a_repeat_and_a_new_chat_prefill_only_what_is_new(model, tokenizer):
    engine, system = engine_for(model, tokenizer, lambda: AutoDrafter(3)), LONG[:200]
    first = system + LONG[200:290] + [7, 7]  # the next turn lacks the two that open the reply
    second = first[:-2] + [1, 2, 3] + LONG[:70]
    for prompt, new in [(first, 292), (second, 73), (second, 0), (system + [9] * 20, 20)]:
        model.rows.clear()
        reply, _ = run_alone(engine, Request(prompt, 10, checkpoints=[len(system)]))
        assert new <= len(prompt) - reply.cached_tokens <= new + 64
        assert sum(model.rows[: -reply.passes]) == len(prompt) - reply.cached_tokens
        assert reply.tokens == plainly(model, prompt, 10)


@pytest.mark.slow
def test_four_replies_share_their_passes(model, tokenizer):
    rng = random.Random(0)
    prompts = [rng.choices(range(64), k=n) for n in (3, 20, 9, 14)]
    texts = [prompt + plainly(model, prompt, 30) for prompt in prompts]

    def guess(seen):
        text = next(text for text in texts if text[: len(seen)] == seen)
        right = text[len(seen)]
        return Draft([right, rng.randrange(64), (right + 1) % 64], [0, 1, 0])

    engine = engine_for(model, tokenizer, lambda: Guessing(guess))
    replies = [engine.submit(Request(prompt, 30)) for prompt in prompts]
    finish(engine)
    assert [reply.prompt_ids + reply.tokens for reply in replies] == texts
    assert len(model.rows) <= 1.5 * (1 + max(reply.passes for reply in replies))


@pytest.mark.slow
def test_a_later_process_starts_from_the_disk(model, tokenizer, tmp_path):
    stored = Runner(model, Traits(files=stamps_of([Path(__file__)])))
    for prompt, most in [(LONG, 300), (LONG, 64), (LONG[:-5] + [1, 2], 64 + 2)]:
        store = PromptStore(tmp_path, 10**9, stored)
        model.rows.clear()
        reply, _ = run_alone(engine_for(stored, tokenizer, disk=store), Request(prompt, 10))
        store.close()
        assert sum(model.rows[:-9]) <= most and reply.tokens == plainly(model, prompt, 10)


@pytest.mark.slow
@pytest.mark.parametrize("make", [ModelDrafter, lambda small: AutoDrafter(4, draft_model=small)])
def test_as_a_draft_model_it_reads_no_text_twice(model, make):
    class Noting(Watched):
        def __call__(self, tokens, cache, *rest, **named):
            starts.append(cache.offset)
            return super().__call__(tokens, cache, *rest, **named)

    starts, large = [], model_called("ours")
    drafter = make(Noting(model))
    for step in PromptLookupDecoder(large, drafter).steps(LONG[:100], 14):
        certain = len(drafter.tokens) - len(step.tokens)
        assert certain == 100 or min(starts, default=certain) >= certain - 5
        starts.clear()
    assert 100 < sum(model.rows) < 100 + 14 * 6


@pytest.mark.slow
@pytest.mark.parametrize("family", OTHERS)
def test_every_other_family_goes_back(family):
    """test_known_families.py checks that these families also rewind and share passes."""
    test_a_decoder_or_its_copy_goes_on_or_back_to_any_later_prompt(Watched(model_called(family)))
