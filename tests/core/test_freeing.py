"""A KV cache is freed as soon as it is no longer needed, without waiting for the garbage collector.

A cache can take gigabytes, but it consists of few Python objects, so it rarely starts a collection.
"""

import gc
import weakref

import pytest

from fakes import BACKENDS, in_a_batch, tiny
from prompt_lookup import (
    AutoDrafter,
    Drafter,
    HiddenStateDrafter,
    ModelDrafter,
    NgramDrafter,
    PromptLookup,
    PromptLookupDecoder,
)

PROMPT = [3, 4, 5, 6] * 3
DRAFTERS = {
    "plain": lambda small: Drafter(),
    "lookup": lambda small: PromptLookup(),
    "ngram": lambda small: NgramDrafter(),
    "auto": lambda small: AutoDrafter(),
    "draft model": lambda small: ModelDrafter(small),
    "auto with a draft model": lambda small: AutoDrafter(3, draft_model=small),
}


@pytest.fixture
def tracked():
    """Return a function that makes a model, and the set of those models' live caches."""
    caches = weakref.WeakSet()

    def make_model(backend):
        model = tiny(backend)
        make_cache = model.make_cache

        def make_tracked_cache():
            cache = make_cache()
            caches.add(cache)
            return cache

        model.make_cache = make_tracked_cache
        return model

    gc.disable()
    yield make_model, caches
    gc.enable()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", [*DRAFTERS, "hidden states"])
@pytest.mark.parametrize("is_abandoned", [False, True])
def test_caches_are_freed_with_their_decoder(tracked, backend, name, is_abandoned):
    make_model, caches = tracked
    drafter = DRAFTERS[name](make_model(backend)) if name in DRAFTERS else HiddenStateDrafter()
    tokens = PromptLookupDecoder(make_model(backend), drafter).generate(PROMPT, 9)
    for count, _ in enumerate(tokens):
        assert caches
        if is_abandoned and count == 3:
            break
    del tokens, drafter
    assert not caches


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", DRAFTERS)
def test_caches_are_freed_with_their_engine_even_if_the_replies_are_kept(tracked, backend, name):
    make_model, caches = tracked
    small = make_model(backend)
    prompts = [PROMPT, PROMPT[1:]]
    replies = in_a_batch(make_model(backend), prompts, 9, lambda: DRAFTERS[name](small))
    assert all(reply.tokens for reply in replies)
    assert not caches
