"""One reply as plain data, which is all that the page knows of it."""

import codecs
from collections.abc import Sequence
from typing import Any

from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.core.ngrams import NgramIndex
from prompt_lookup.engine.reply import Reply
from prompt_lookup.engine.text import Piece

Json = dict[str, Any]


def pass_record(piece: Piece) -> Json:
    """What the page needs of a piece's pass. It keeps none of the logits."""
    assert piece.step and piece.step.output
    step = piece.step
    draft = piece.step.draft
    n_used = len(piece.tokens) + piece.ends_in_eos  # a stop string may have cut the pass short
    record = {
        "guesses": draft.tokens,
        "parents": draft.parents,
        "probabilities": [round(float(p), 3) if 0 <= p <= 1 else None for p in draft.probabilities],
        "origins": draft.origins,
        "reason": str(draft.reason),
        "likeliest": piece.step.output.best,  # after each row
        "kept_rows": step.rows[:n_used],
        "tokens": step.tokens[:n_used],
        "seconds": round(step.seconds, 5),
    }
    if len(draft.sizing) > 1:
        rates = [tokens / cost for tokens, cost in draft.sizing]
        record["sized"] = rates.index(max(rates))
        record["sizing"] = [[round(tokens, 2), round(cost, 2)] for tokens, cost in draft.sizing]
    return record


def reply_record(reply: Reply, passes: list[Json], tokenizer: Tokenizer, **about: object) -> Json:
    """`about` names the model and the drafter, and may give `plain_seconds` for a token."""
    ids = reply.prompt_ids + [token for each in passes for token in each["tokens"]]
    _find_missing_origins(reply.prompt_ids, passes)
    used = {*ids, *(token for each in passes for token in each["guesses"] + each["likeliest"])}
    spellings = {i: tokenizer.spelling(i).decode(errors="backslashreplace") for i in sorted(used)}
    # A character may be spread over several tokens. In the running text, it goes with the last.
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return about | {
        "is_sampled": reply.request.sampler.temp > 0,
        "has_grammar": reply.request.grammar is not None,
        "finish_reason": reply.finish_reason,
        "prompt_length": len(reply.prompt_ids),
        "cached_tokens": reply.cached_tokens,
        "ids": ids,
        "text": [decoder.decode(tokenizer.spelling(token)) for token in ids],
        "spellings": {token: text or f"<{token}>" for token, text in spellings.items()},
        "controls": [token for token in spellings if tokenizer.control_name(token)],
        "passes": passes,
    }


def _find_missing_origins(prompt: Sequence[int], passes: list[Json]) -> None:
    """For a drafter that does not say where its guesses came from, look for them in the text."""
    if all(None not in each["origins"] for each in passes):
        return
    index = NgramIndex(range(2, 5))
    index.extend(prompt)
    for each in passes:
        origins = each["origins"] = list(each["origins"])
        paths = [index.tokens[-3:]]
        for i, (token, parent) in enumerate(zip(each["guesses"], each["parents"], strict=True)):
            paths.append([*paths[parent][-3:], token])
            if origins[i] is None:
                origins[i] = _place_of(paths[-1], origins[parent - 1] if parent else None, index)
                each["origins_are_inferred"] = True
        index.extend(each["tokens"])


def _place_of(path: list[int], before: object, index: NgramIndex) -> int | str:
    """Just after the guess before it, if that fits; else at the latest of the longest matches."""
    text = index.tokens
    if isinstance(before, int) and text[before + 1 : before + 2] == path[-1:]:
        return before + 1
    for n in range(len(path), 1, -1):
        if text[-n:] == path[-n:]:  # the index lists an n-gram only once it has a follower
            return len(text) - 1
        if places := index.after(path[-n:]):
            return places[-1] - 1
    return "own rule"
