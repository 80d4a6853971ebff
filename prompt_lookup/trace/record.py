"""Record one reply as plain data. All facts are computed here, and the page only draws them."""

import codecs
from numbers import Integral
from typing import Any

from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.decoder import matching_row
from prompt_lookup.drafters.origins import Found
from prompt_lookup.engine.reply import Reply
from prompt_lookup.engine.text import Piece

Json = dict[str, Any]


def pass_record(piece: Piece) -> Json:
    """Return the data that the page shows for one pass. The logits are not stored."""
    step = piece.step
    assert step and step.output
    draft = step.draft
    picks = list(step.output.best)  # the sampler picked only for the kept rows
    for row, token in zip(step.rows, step.tokens, strict=True):
        picks[row] = token
    n_used = len(piece.tokens) + piece.ends_in_eos  # a stop string may have cut the pass short
    record = {
        "guesses": draft.tokens,
        "parents": draft.parents,
        "probabilities": [round(float(p), 3) if 0 <= p <= 1 else None for p in draft.probabilities],
        "matched": int(draft.matched),
        "origins": draft.origins,
        "reason": str(draft.reason),
        "likeliest": step.output.best,
        "picks": picks,
        "verdicts": _verdicts(piece, n_used),
        "kept_rows": step.rows,
        "tokens": step.tokens[:n_used],
        "seconds": round(step.seconds, 5),
    }
    if len(draft.sizing) > 1:
        ratios = [tokens / cost for tokens, cost in draft.sizing]
        record["sized"] = ratios.index(max(ratios))
        record["sizing"] = [[round(x, 3) for x in (*xs, xs[0] / xs[1])] for xs in draft.sizing]
    return record


def _verdicts(piece: Piece, n_used: int) -> list[str]:
    """Return the verdict on each guess.

    Only a guess that follows the accepted path is compared with the model's pick.
    """
    step = piece.step
    assert step
    path = step.rows[:n_used]
    last = (
        matching_row(step.draft, path[-1], step.tokens[n_used - 1]) if piece.finish_reason else None
    )
    verdicts = ["accepted"]
    for row, parent in enumerate(step.draft.parents, 1):
        if row in path:
            verdicts.append("accepted")
        elif row == last:
            verdicts.append("the end")
        elif verdicts[parent] == "accepted":
            verdicts.append("wrong")
        else:
            verdicts.append("past the end" if "end" in verdicts[parent] else "after a wrong guess")
    return verdicts[1:]


def reply_record(reply: Reply, passes: list[Json], tokenizer: Tokenizer, **about: object) -> Json:
    """Return the record of a whole reply.

    `about` names the model and the drafter, and may give `plain_seconds`, the time per token of
    plain decoding.
    """
    ids = reply.prompt_ids
    for each in passes:
        each["origins"] = _origins(each, ids)
        ids += each["tokens"]
    used = {
        *ids,
        *(x for each in passes for x in each["guesses"] + each["likeliest"] + each["picks"]),
    }
    spellings = {token: tokenizer.spelling(token) or b"<%d>" % token for token in sorted(used)}
    # A character may be split over several tokens. The running text assigns it to the last.
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    sampler = reply.request.sampler
    return about | {
        "temp": sampler.temp,
        "seed": str(sampler.seed),  # JavaScript would round a large number
        "has_penalties": sampler.penalises,
        "has_grammar": reply.request.grammar is not None,
        "ending": _ending(reply),
        "stop_string": reply.stop_string,
        "drafted": reply.drafted,
        "accepted": reply.accepted,
        "prompt_length": len(reply.request.prompt_ids),
        "cached_tokens": reply.cached_tokens,
        "ids": ids,
        "text": _without_ending([decoder.decode(spellings[token]) for token in ids], reply),
        "bytes": {token: list(spelling) for token, spelling in spellings.items()},
        "parts": [x for x, own in spellings.items() if own.decode(errors="ignore").encode() != own],
        "controls": [token for token in spellings if tokenizer.control_name(token)],
        "passes": passes,
    }


def _without_ending(texts: list[str], reply: Reply) -> list[str]:
    """Remove the end token or the stop string from the tokens' texts, as the reply's text does."""
    n_hidden = len(texts[-1]) if len(reply.picks) > len(reply.tokens) else 0
    if stop := reply.stop_string:
        whole = "".join(texts)
        start = whole.find(stop, max(len(whole) - len(texts[-1]) - len(stop) + 1, 0))
        n_hidden = len(whole) - start if start >= 0 else n_hidden
    for i in reversed(range(len(reply.request.prompt_ids), len(texts))):
        n_shown = max(len(texts[i]) - n_hidden, 0)
        n_hidden -= len(texts[i]) - n_shown
        texts[i] = texts[i][:n_shown]
    return texts


def _ending(reply: Reply) -> str:
    if reply.stop_string:
        return "stop string"
    return "end token" if reply.finish_reason == "stop" else reply.finish_reason


def _origins(record: Json, text: list[int]) -> list[Json]:
    """Return the origin of each guess, as the drafter reports it.

    An origin that contradicts the text is left out.
    """
    paths: list[list[int]] = [[]]  # for each row, the guesses that lead to it
    found: list[Json] = [{}]
    for token, parent, origin in zip(
        record["guesses"], record["parents"], record["origins"], strict=True
    ):
        paths.append([*paths[parent], token])
        before = found[parent]
        if isinstance(origin, Integral):  # a plain index is the match of the draft's first guess
            goes_on = before.get("place") == int(origin) - 1
            first = 0 if parent else record["matched"]
            origin = Found(int(origin), before["matched"] + 1 if goes_on else first)
        if isinstance(origin, Found):
            found.append(_copy(origin, text, paths[-1]))
        else:
            found.append({"kind": origin if isinstance(origin, str) else "not stated"})

    for row in range(len(found) - 1, 0, -1):  # count how many guesses each copy continues for
        own = found[row]
        before = found[record["parents"][row - 1]]
        if own["kind"] == before.get("kind") == "copy" and own["place"] == before["place"] + 1:
            before["length"] = own["length"] + 1
    return found[1:]


def _copy(found: Found, text: list[int], path: list[int]) -> Json:
    """Describe a copied guess.

    `path` holds the guesses after the text, up to and including this one.
    """

    def at(place: int) -> int:
        return text[place] if place < len(text) else path[place - len(text)]

    if found.place is None:
        return {"kind": "source"}
    here = len(text) + len(path) - 1
    if not (0 <= found.place < here and at(found.place) == path[-1]):
        return {"kind": "not stated"}
    if found.place >= len(text):
        return {"kind": "repeat"}
    most = min(found.matched, found.place)
    matched = next((n for n in range(most) if at(found.place - 1 - n) != at(here - 1 - n)), most)
    copy = {"kind": "copy", "place": found.place, "matched": matched, "length": 1}
    return copy | ({"kind": "count", "times": found.times} if found.times else {})
