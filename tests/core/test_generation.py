"""The decoder at its edges: prompts, caches, limits, and trouble in a pass."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fakes import BACKENDS, Guessing, Scripted, counting, fed, generate, tiny
from prompt_lookup import (
    Draft,
    Drafter,
    InputError,
    NgramDrafter,
    PromptLookup,
    PromptLookupDecoder,
    Sampler,
    stream_text,
)
from prompt_lookup.decoder import Generation
from prompt_lookup.model import KVCache

seeded = settings(max_examples=100, derandomize=True, deadline=None, database=None)


def test_every_pass_emits_a_token_even_if_the_pick_depends_on_the_row_count():
    model = Scripted(lambda seen: model.rows_fed[-1])
    assert len(generate(model, [0], 30, Guessing(lambda seen: [50] * (len(seen) % 5)))) == 30
    assert len(model.rows_fed) == 30


@pytest.mark.parametrize("prompt", [[], [1] * 32, [100], [-1]])
def test_a_prompt_that_cannot_run_is_refused(prompt):
    for limit in (5, 0):
        with pytest.raises(InputError):
            generate(Scripted(len, context=32), prompt, limit)


@pytest.mark.parametrize("length", [1, 2, 7, 8, 9, 64])
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_prompt_is_read_in_chunks_with_logits_for_its_last_token_only(backend, length):
    model, prompt = tiny(backend), [i * 7 % 24 for i in range(length)]
    whole = generate(model, prompt, 10)
    model.prefill_step, done = 8, []
    steps = list(
        PromptLookupDecoder(model).steps(prompt, 10, lambda r: done.append(r.cache.offset))
    )
    assert [n for n in done if n <= length][:-1] == [*range(8, length, 8), length]
    assert (steps[0].logits.shape, steps[0].rows) == ((1, 24), [0])
    assert [token for step in steps for token in step.tokens] == whole


@pytest.mark.slow
@pytest.mark.parametrize("make", [PromptLookup, NgramDrafter])
def test_a_decoder_left_in_mid_draft_starts_its_next_prompt_afresh(make):
    model = tiny()
    used = PromptLookupDecoder(model, make())
    abandoned = used.generate([1, 2, 3, 4] * 20, 40)
    for _ in range(37):
        next(abandoned)
    abandoned.close()

    def trace(decoder):
        return [(step.draft, step.tokens) for step in decoder.steps([1, 2, 5, 6] * 4, 40)]

    assert trace(used) == trace(PromptLookupDecoder(model, make()))


def begun(model, prompt, limit, drafter=None, sampler=None):
    choices = drafter or Drafter(), sampler or Sampler()
    return Generation(model, model.make_cache(), prompt, limit, *choices)


def test_a_cache_is_handed_on_from_one_reply_to_the_next():
    decoder = PromptLookupDecoder(counting())
    next(decoder.steps([1, 2]))
    first = decoder.last_cache.last.cache
    next(decoder.steps([1, 2]))
    assert decoder.last_cache.last.cache is first


def test_room_is_made_for_a_whole_prompt_at_its_first_chunk(monkeypatch):
    monkeypatch.setattr(KVCache, "GROWTH", 2)
    model = tiny()
    model.prefill_step = 4
    reply = begun(model, [1] * 20, 1)
    sizes = [reply.cache.nbytes for step in reply.run() if step is None]
    assert sizes == [reply.cache.nbytes] * 5


def test_the_cache_refuses_to_rewind_forwards_or_below_zero():
    tiny().make_cache().truncate(0)
    for length in (-1, 1):
        with pytest.raises(ValueError):
            tiny().make_cache().truncate(length)


def test_a_pass_that_a_guess_made_overflow_is_run_again_without_guesses():
    model = Scripted(lambda seen: [np.nan] * 100 if 66 in seen else seen[-1] + 1)
    assert generate(model, [0], 4, Guessing(lambda _: [66])) == [1, 2, 3, 4]
    model.rows_fed.clear()
    with pytest.raises(InputError, match="not finite"):
        generate(model, [65], 4)
    assert model.rows_fed == [1, 1]


@pytest.mark.parametrize("failing_pass", [0, 1, 2])
def test_a_cache_is_not_used_again_after_a_pass_was_broken_off(failing_pass):
    class Failing(Scripted):
        def __call__(self, tokens, cache, *args, **options):
            if len(self.rows_fed) == failing_pass:
                self.rows_fed.append(0)
                cache.tokens[:] = [50] * (len(cache.tokens) or 1)
                raise KeyboardInterrupt
            return super().__call__(tokens, cache, *args, **options)

    decoder = PromptLookupDecoder(Failing(lambda seen: sum(seen) % 100), Drafter())
    decoder.model.prefill_step = 2
    with pytest.raises(KeyboardInterrupt):
        list(decoder.generate([1, 2, 3], 3))
    assert list(decoder.generate([1, 2, 3], 3)) == [6, 12, 24]


def first_draft(model, draft, limit=50):
    steps = PromptLookupDecoder(model, Guessing(lambda _: draft)).steps([0], limit)
    next(steps)
    return next(steps).draft


def test_a_model_that_takes_no_trees_gets_one_chain_and_one_that_takes_no_drafts_none():
    model, tree = counting(), Draft([2, 7, 3, 8], parents=[0, 0, 1, 2])
    assert first_draft(model, tree) == tree
    model.takes_trees = False
    assert first_draft(model, tree) == Draft([2, 3])
    model.takes_drafts = False
    assert first_draft(model, tree) == Draft()


def test_a_draft_fills_the_room_left_and_holds_only_ids_of_the_vocabulary():
    assert first_draft(counting(), Draft([2, 3, 4, 5]), limit=5).tokens == [2, 3, 4]
    assert first_draft(counting(), Draft([-1, 0, 99, 100], [0] * 4)).tokens == [0, 99]


def test_a_reply_that_has_lost_its_cache_to_a_later_one_cannot_go_on():
    decoder = PromptLookupDecoder(counting())
    next(earlier := decoder.generate([0]))
    assert list(decoder.generate([5], 0)) == [] and next(earlier) == 2
    next(decoder.generate([5]))
    with pytest.raises(RuntimeError):
        next(earlier)


def test_a_reply_has_256_tokens_unless_told_otherwise():
    decoder = PromptLookupDecoder(counting(), Drafter())
    assert len(list(decoder.generate([0]))) == len(list(decoder.steps([0]))) == 256


def test_a_prompt_may_end_in_eos_and_a_reply_may_be_only_that():
    model = Scripted(lambda seen: seen[-1] + 1, eos=[3])
    assert not begun(model, [3], 2).finished
    assert generate(model, [3], 2) == [4, 5]
    assert generate(model, [2], 2) == []


def test_progress_counts_only_the_part_of_a_prompt_that_is_new(tokenizer):
    decoder, calls = PromptLookupDecoder(counting()), []
    decoder.model.prefill_step = 2
    list(decoder.steps([1, 2, 3], 1))
    prompt = [1, 2, 3, 9, 9, 9]
    pieces = stream_text(decoder, tokenizer, prompt, 2, progress=lambda *read: calls.append(read))
    steps = [piece.step for piece in pieces if piece.step]
    assert calls == [(2, 3), (3, 3)] and all(0 < step.seconds < 60 for step in steps)


@seeded
@given(
    st.lists(st.integers(0, 2), min_size=1, max_size=40),
    st.integers(1, 6),
    st.booleans(),
    st.booleans(),
)
def test_the_vectorized_scan_finds_what_a_plain_one_would(text, longest, short_tail, most_recent):
    """Explore repetitive texts and all lookup options, with a simple loop as the reference."""

    def scan():
        for n in range(longest, 0, -1):
            starts = [i for i in range(n, len(text)) if text[i - n : i] == text[-n:]]
            if starts := [i for i in starts if short_tail or i + 5 <= len(text)]:
                return text[starts[-1 if most_recent else 0] :][:5]
        return []

    options = {"ngram_max": longest, "short_tail": short_tail, "most_recent": most_recent}
    assert fed(PromptLookup(5, **options), text).propose().tokens == scan()


@pytest.mark.parametrize("waits", [1, 2, 3, 4, 5])
def test_an_interrupt_while_the_device_is_waited_for_loses_nothing_that_was_read(waits):
    model = Scripted(lambda seen: sum(seen) % 97)
    model.prefill_step = 1
    decoder, countdown = PromptLookupDecoder(model, Drafter()), [*range(waits)]

    def interrupt(reply):
        if countdown.pop() == 0:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(decoder.steps([1, 2, 3], 4, interrupt))
    model.rows_fed.clear()
    assert list(decoder.generate([1, 2, 3], 4)) == [6, 12, 24, 48]
    assert len(model.rows_fed) == 6 - min(waits, 2)
