"""`--compare`: decode again with no drafts, and judge any difference."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import prompt_lookup as pl
from prompt_lookup.cli.command import note, say
from prompt_lookup.cli.reply import Reply

_MEANING = {
    "near-tie": "That is a near-tie, which rounding can flip.",
    "bug": "That is no near-tie, so it is a bug: a draft must never change the reply.",
}


def compare(
    reply: Reply,
    decoder: pl.PromptLookupDecoder,
    stream: Callable[[pl.PromptLookupDecoder], Iterable[pl.Piece]],
) -> None:
    """Report on stderr, and fill in `reply.compare`."""
    from prompt_lookup.measuring.ties import judge

    if reply.interrupted:
        return
    note("Decoding again without drafts...")
    decoder = pl.PromptLookupDecoder(decoder.model, pl.Drafter(), decoder.sampler, decoder.grammar)
    plain = Reply(reply.prompt_ids)
    found: dict[str, Any] = {}
    try:
        for piece in stream(decoder):
            i = len(plain.picks)
            plain.add(piece)
            if piece.step and not found and plain.picks[i:] != reply.picks[i : i + 1]:
                found = judge(decoder, piece.step, reply.prompt_ids, reply.picks, i)
    except KeyboardInterrupt:
        reply.compare = {"verdict": "interrupted"}
        return
    if not found and plain.picks != reply.picks:
        found = {"verdict": "bug", "position": len(plain.picks) + 1}

    reply.compare = found = {"verdict": "same", "position": None, "logit_gap": None} | found
    found["speedup"] = reply.speed / plain.speed if plain.passes and reply.passes else None
    if found["speedup"]:
        say(f"Plain: {plain.speed:.1f} tokens/s. Speed-up: {found['speedup']:.2f}x.")
    if found["verdict"] == "same":
        say("The tokens are the same.")
    else:
        gap = found["logit_gap"]
        why = "one reply ends there" if gap is None else f"the logit gap there is {gap:.4f}"
        say(f"The tokens differ from token {found['position']} on; {why}.")
        say(_MEANING[found["verdict"]])
