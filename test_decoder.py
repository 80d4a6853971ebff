"""What the decoder promises. Nothing here needs a download: python test_decoder.py

It begins with a small test for each step, so the first failure names the idea that is broken.
Most use a scripted model that counts: after the token 5 it picks 6. `tiny()` is a real Mistral with
a few random weights, and `Guessing(rule)` is a drafter that proposes whatever the rule returns.
"""

import random
import sys
from importlib.util import find_spec

if __name__ == "__main__":  # pytest imports this file again, with tests/support/ on the path
    if not find_spec("pytest"):
        sys.exit("error: pytest is not installed; run: pip install pytest")
    import pytest

    sys.exit(pytest.main([__file__, *sys.argv[1:]]))

import numpy as np
import pytest

from fakes import (
    Guessing,
    Scripted,
    counting,
    fed,
    generate,
    in_a_batch,
    oracle,
    random_trees,
    reciting,
    tiny,
)
from prompt_lookup import AutoDrafter, Draft, Drafter, NgramDrafter, Sampler
from prompt_lookup.decoder import (
    Generation,
    PromptLookup,
    PromptLookupDecoder,
    accepted_path,
    tree_depths,
    tree_mask,
)
from prompt_lookup.extensions.decoder import ExtendedDecoder

# After the text 0 1, this guesses "2 3", "2 77" and "88". A model that counts wants 2 3 4.
#
#     row 0: 1 ─┬─ row 1: 2 ─┬─ row 2: 77
#               │            └─ row 4: 3
#               └─ row 3: 88
TREE = Draft(tokens=[2, 77, 88, 3], parents=[0, 1, 0, 1])


def after_prefill(model, prompt, drafter=None, max_tokens=20):
    generation = Generation(
        model, model.make_cache(), prompt, max_tokens, drafter or Drafter(), Sampler()
    )
    list(generation.prefill())
    return generation


def look_up(text, **options):
    return fed(PromptLookup(**options), text).propose().tokens


def picks_along(draft, picks, eos_ids=()):
    """`picks` has the model's choice after each row."""
    return accepted_path(draft, lambda row, kept: picks[row], eos_ids)


# One step at a time.


def test_prefill_reads_the_prompt_and_picks_the_first_token():
    generation = after_prefill(counting(), [5, 6, 7])
    assert generation.tokens == [5, 6, 7, 8], "prefill: the prompt's last row gives the first token"
    assert generation.cache.tokens == [5, 6, 7], (
        "prefill: the cache keeps the prompt, but not the pick"
    )


def test_the_lookup_copies_what_followed_the_match():
    assert look_up([5, 6, 7, 8, 5], n_draft=2) == [6, 7], "lookup: copy what FOLLOWED the first 5"
    assert look_up([5, 6, 7], n_draft=1) == [], "lookup: the end must not match itself"
    text = [2, 8, 1, 2, 9, 1, 2]
    assert look_up(text, n_draft=1) == [9], "lookup: the longer match, 1 2, must win over 2"


def test_the_drafter_proposes_the_draft_and_is_told_how_much_room_is_left():
    drafter = Guessing(lambda text: [2, 3, 4])
    draft = after_prefill(counting(), [0], drafter, max_tokens=4).draft()
    assert draft.tokens == [2, 3, 4], "draft: the guesses are those that the drafter proposed"
    assert drafter.pass_limits.depth == 2, "draft: of three tokens left, the model's pick is one"


def test_a_row_sees_itself_and_its_ancestors():
    mask = tree_mask(TREE)
    assert mask.diagonal().all(), "mask: a row sees itself"
    assert mask[4, 1] and mask[4, 0], "mask: row 4 sees its parent, row 1, and all that that sees"
    assert not mask[4, 2] and not mask[4, 3], "mask: row 4 must not see its rivals, rows 2 and 3"
    assert not np.triu(mask, 1).any(), "mask: no row sees a later one"
    assert list(tree_depths(mask)) == [0, 1, 2, 1, 2], "depths: rivals stand at the same position"


def test_verify_gives_each_row_the_logits_of_plain_decoding():
    model = tiny(vocab=100)
    generation = after_prefill(model, [4, 9, 4])
    logits = np.asarray(generation.verify(TREE))
    assert len(logits) == 5, "verify: feed the last token, as row 0, and the four guesses"
    for row, path in enumerate([[], [2], [2, 77], [88], [2, 3]]):
        alone = model(generation.tokens + path, model.make_cache())[-1]
        is_same = np.allclose(logits[row], alone, atol=2e-3)
        assert is_same, f"verify: row {row} must see the text and {path}, at their own positions"


def test_accept_keeps_the_matched_prefix_and_one_token_more():
    chain = Draft([2, 77, 4])
    _, kept = picks_along(chain, [9, 0, 0, 0])
    assert kept == [9], "accept: even if the first guess is wrong, row 0 gives the model's pick"
    _, kept = picks_along(chain, [2, 3, 4, 5])
    assert kept[:2] == [2, 3], "accept: 2 was right, and the model's 3 takes the place of 77"
    assert len(kept) == 2, "accept: rows after the wrong guess saw the wrong text, so stop there"
    _, kept = picks_along(chain, [2, 77, 4, 5])
    assert kept == [2, 77, 4, 5], "accept: if all guesses are right, the last row adds one more"
    _, kept = picks_along(chain, [2, 77, 4, 5], eos_ids=[77])
    assert kept == [2, 77], "accept: nothing may follow the end token, even if it was guessed"


def test_accept_follows_the_branch_that_the_model_picks():
    rows, _ = picks_along(TREE, [3, 0, 0, 0, 0])
    assert rows == [0], "accept: 3 was guessed after 2, so it is no guess for row 0"
    generation = after_prefill(counting(), [0])
    step = generation.accept(TREE, generation.verify(TREE))
    assert step.rows == [0, 1, 4], "accept: the picks 2 and 3 lead through rows 1 and 4"
    assert generation.tokens == [0, 1, 2, 3, 4], (
        "accept: the text gains the model's picks, and no others"
    )


def test_rewind_leaves_the_cache_with_all_of_the_text_but_its_last_token():
    generation = after_prefill(counting(), [0])
    generation.rewind(generation.accept(TREE, generation.verify(TREE)))
    assert not {77, 88} & {*generation.cache.tokens}, (
        "rewind: 77 and 88 were rejected, so they must go"
    )
    assert generation.cache.tokens == [0, 1, 2, 3], (
        "rewind: row 0 and the accepted guesses must stay"
    )


def test_mistral_s_cache_closes_the_gaps_that_rejected_rows_leave():
    model = tiny(vocab=100)
    generation = after_prefill(model, [4, 9, 4])
    generation.verify(TREE)
    generation.cache.keep([0, 1, 4])
    assert generation.cache.offset == 6, "KVCache.keep: three rows join the prompt's three"
    alone = model([*generation.tokens, 2, 3, 4], model.make_cache())[-1]
    is_same = np.allclose(model([4], generation.cache)[0], alone, atol=2e-3)
    assert is_same, "KVCache.keep: row 4 must move up, into the place of the rejected row 2"


def test_the_loop_makes_the_same_text_in_fewer_passes():
    model = counting()
    drafter = Guessing(lambda text: [text[-1] + 1, text[-1] + 2, 77])
    generation = Generation(model, model.make_cache(), [0], 7, drafter, Sampler())
    steps = [step for step in generation.run() if step]
    assert generation.tokens == [*range(8)], "loop: the text is the model's own, up to the limit"
    assert generation.cache.tokens == [*range(7)], "loop: each pass ends with the rewind"
    assert drafter.tokens == generation.tokens, "loop: the drafter is told of each pass's tokens"
    assert [len(step.tokens) for step in steps] == [1, 3, 3], "loop: right guesses save passes"


# The output is that of plain decoding.

SAMPLERS = [Sampler(), Sampler(temp=0.8, top_p=0.9, repetition_penalty=1.2, seed=2)]
PROMPT = [1, 2, 3, 4, 5] * 4


@pytest.mark.parametrize("sampler", SAMPLERS, ids=["greedy", "sampled"])
@pytest.mark.parametrize("make", [PromptLookup, NgramDrafter, AutoDrafter])
def test_every_drafter_gives_the_plain_output(make, sampler):
    plain = generate(tiny(), PROMPT, 12, Drafter(), sampler)
    assert generate(tiny(), PROMPT, 12, make(), sampler) == plain, "a draft changed the reply"


@pytest.mark.parametrize("sampler", SAMPLERS, ids=["greedy", "sampled"])
@pytest.mark.parametrize("window", [None, 4])
def test_any_tree_of_guesses_gives_the_plain_output(window, sampler):
    """Explore random draft trees that mix right and wrong guesses at every depth."""
    model = tiny(window=window)
    plain = generate(model, PROMPT, 24, Drafter(), sampler)
    drafter = random_trees(PROMPT + plain, random.Random(0))
    assert generate(model, PROMPT, 24, drafter, sampler) == plain, "a draft changed the reply"


@pytest.mark.parametrize("sampler", SAMPLERS, ids=["greedy", "sampled"])
@pytest.mark.parametrize("limit", [1, 2, 7, 24])
def test_decoder_py_by_itself_gives_the_plain_output(limit, sampler):
    plain = generate(tiny(), PROMPT, limit, Drafter(), sampler)
    for drafter in (PromptLookup(), oracle(PROMPT + plain + [0] * 10, 10)):
        decoder = PromptLookupDecoder(tiny(), drafter, sampler)
        assert list(decoder.generate(PROMPT, limit)) == plain, "a draft changed the reply"


def test_replies_that_share_their_passes_give_the_plain_output():
    model = tiny(vocab=10)
    prompts = [PROMPT, [7, 8, 7, 8, 7], [9]]
    replies = in_a_batch(model, prompts, 16, lambda: PromptLookup(3, short_tail=True))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply.tokens == generate(model, prompt, 16), "a shared pass changed the reply"
    assert any(reply.accepted for reply in replies), "a shared pass checks guesses too"


# Stopping.


def test_stops_at_eos_inside_an_accepted_draft():
    prompt, eos = [1, 2, 3, 99, 4, 5, 1], 99
    model = reciting(prompt, [2, 3, eos, 4, 5, 1], eos=[eos])
    assert generate(model, prompt, 50, PromptLookup(n_draft=4)) == [2, 3]
    assert model.rows_fed == [7, 5]


@pytest.mark.parametrize("limit", range(-1, 13))
def test_stops_at_exactly_the_limit_with_no_eos_defined(limit):
    text = list(range(40))
    assert (
        generate(reciting([0], text[1:]), [0], limit, oracle(text, 10)) == text[1:][: max(limit, 0)]
    )


def test_a_draft_is_shortened_to_the_room_left_in_the_context():
    model, prompt = tiny(context=32), [1] * 29
    plain = generate(model, prompt, 50)
    assert len(plain) == 3
    assert generate(model, prompt, 50, oracle(prompt + plain + [0] * 10, 10)) == plain


# What the subclass ExtendedDecoder adds.


def test_a_draft_leaves_room_for_the_model_s_own_token():
    decoder = ExtendedDecoder(counting(), Guessing(lambda text: [2, 3, 4]))
    _, step = decoder.steps([0], max_tokens=4)
    assert step.draft.tokens == [2, 3], "draft: of three tokens left, the model's pick is one"


def test_a_shared_prefix_is_not_read_again():
    model = Scripted(lambda seen: sum(seen) % 100)
    decoder = ExtendedDecoder(model)
    first = list(range(50))
    second = [*first, *decoder.generate(first, 10), 7, 8, 9]
    for prompt, rows in [(second, 4), (second, 1), (first[:30] + [5, 5], 2)]:
        fresh = generate(model, prompt, 5)
        model.rows_fed.clear()
        assert list(decoder.generate(prompt, 5)) == fresh
        assert model.rows_fed[0] == rows


# The lookup's options.


def test_lookup_takes_the_first_match_of_the_longest_ngram():
    text = [3, 10, 11, 2, 3, 20, 21, 2, 3, 30, 31, 2, 3]
    assert look_up(text, n_draft=2) == [20, 21]
    assert look_up(text, n_draft=2, most_recent=True) == [30, 31]
    assert look_up(text, n_draft=2, ngram_max=1) == [10, 11]
    assert look_up(text, n_draft=2, ngram_min=3) == []


def test_lookup_skips_a_match_with_a_short_tail_unless_told_otherwise():
    assert look_up([1, 2, 3, 1]) == []
    assert look_up([1, 2, 3, 1], short_tail=True) == [2, 3, 1]


def test_lookup_copies_ten_tokens_after_up_to_three_and_turns_to_a_source_last():
    assert fed(PromptLookup(), [*range(20), 0, 1, 2, 3]).propose() == Draft(
        [*range(4, 14)], matched=3
    )
    drafter = PromptLookup(2)
    drafter.add_source([7, 8, 20, 21])
    assert fed(drafter, [7, 8]).propose().tokens == [20, 21]
    assert fed(drafter, [7, 8, 5, 6, 8], 3).propose().tokens == [5, 6]


def test_lookup_takes_the_longest_match_among_all_sources():
    drafter = PromptLookup(1)
    drafter.add_source([8, 20])
    drafter.add_source([7, 8, 30])
    assert fed(drafter, [7, 8]).propose().tokens == [30]
