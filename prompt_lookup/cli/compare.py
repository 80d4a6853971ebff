"""`--compare`: decode again with no drafts, and judge any difference."""

from typing import Any

from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.cli.stderr import note, say
from prompt_lookup.core.target import Target
from prompt_lookup.decoder import Drafter
from prompt_lookup.engine.reply import Reply, Transcriber
from prompt_lookup.extensions.decoder import ExtendedDecoder
from prompt_lookup.measuring.ties import judge

_MEANING = {
    "near-tie": "That is a near-tie, which rounding can flip.",
    "bug": "That is not a near-tie, so it is a bug: a draft must never change the reply.",
}


def compare(model: Target, tokenizer: Tokenizer, reply: Reply) -> None:
    """Decode the reply again without drafts, report on stderr, and fill in `reply.compare`."""
    if reply.interrupted:
        return
    note("Decoding again without drafts...")
    request = reply.request
    plain = Reply(request)
    transcriber = Transcriber(plain, tokenizer, model.eos_ids)
    decoder = ExtendedDecoder(model, Drafter(), request.sampler, request.grammar)
    found: dict[str, Any] = {}
    try:
        for i, step in enumerate(decoder.steps(request.prompt_ids, request.max_tokens)):
            if not found and step.tokens != reply.picks[i : i + 1]:
                found = judge(request, step, reply.picks, i)
            transcriber.add(step, is_last=False)
            transcriber.flush()
            if plain.is_over:
                break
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
