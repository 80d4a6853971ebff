"""`--compare`: decode again with no drafts, and judge any difference."""

from dataclasses import replace
from typing import Any

from prompt_lookup.cli.command import note, say
from prompt_lookup.decoder import Drafter
from prompt_lookup.engine.drafting import Drafting
from prompt_lookup.engine.engine import Engine
from prompt_lookup.engine.reply import Reply
from prompt_lookup.measuring.ties import judge

_MEANING = {
    "near-tie": "That is a near-tie, which rounding can flip.",
    "bug": "That is no near-tie, so it is a bug: a draft must never change the reply.",
}


def compare(engine: Engine, reply: Reply) -> None:
    """Report on stderr, and fill in `reply.compare`."""
    if reply.interrupted:
        return
    note("Decoding again without drafts...")
    plain = Reply(replace(reply.request, prediction=()))
    found: dict[str, Any] = {}
    try:
        pieces = Engine(engine.model, engine.tokenizer, Drafting(Drafter)).stream(plain)
        for i, step in enumerate(piece.step for piece in pieces if piece.step):
            if not found and step.tokens != reply.picks[i : i + 1]:
                found = judge(reply.request, step, reply.picks, i)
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
