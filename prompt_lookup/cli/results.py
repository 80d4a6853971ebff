"""Print a reply's statistics, as a line or as JSON."""

import json
import os
from pathlib import Path
from typing import Any

from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.cli.command import INTERRUPTED
from prompt_lookup.cli.compare import compare
from prompt_lookup.cli.settings import DecodingSettings, ReplySettings
from prompt_lookup.cli.stderr import note, say
from prompt_lookup.core.errors import writing
from prompt_lookup.core.target import Target
from prompt_lookup.engine.reply import Reply
from prompt_lookup.loading.hub import default_model
from prompt_lookup.system import signals
from prompt_lookup.system.files import write_atomically
from prompt_lookup.system.machine import hardware, versions
from prompt_lookup.trace.page import page, refuse_another_kind
from prompt_lookup.trace.record import reply_record


def print_json(args: ReplySettings, reply: Reply, **more: object) -> None:
    made_by = provenance(args, seed=reply.request.sampler.seed)
    print(json.dumps(reply.record() | made_by | more), flush=True)


def provenance(args: DecodingSettings, **choices: Any) -> dict[str, Any]:
    """Return the JSON keys that say what produced a reply.

    `choices` are the settings that may differ from reply to reply.
    """
    made_by = {"model": args.model or default_model(), "drafter": args.drafter, **choices}
    return made_by | {"versions": versions(), "hardware": hardware()}


def print_results(args: ReplySettings, model: Target, tokenizer: Tokenizer, reply: Reply) -> None:
    """Print what follows a reply's text: the statistics, and any output that flags request."""
    _print_statistics(args, reply)
    if reply.flaw:
        say(f"error: {reply.flaw}")
    if args.compare:
        compare(model, tokenizer, reply)
    if args.json and args.mode != "edit":
        print_json(args, reply)
    if args.trace:
        _write_trace(args, tokenizer, reply)


def _write_trace(args: ReplySettings, tokenizer: Tokenizer, reply: Reply) -> None:
    """Write the trace page. In a chat or an edit of several parts, each page replaces the last."""
    assert args.trace
    name = str(args.model or default_model())
    about: dict[str, Any] = {"drafter": os.path.basename(args.drafter)}
    about["model"] = os.path.basename(os.path.abspath(name)) if os.path.exists(name) else name
    if speedup := (reply.compare or {}).get("speedup"):
        about["plain_seconds"] = round(speedup / reply.speed, 5)
    html = page(reply_record(reply, reply.trace, tokenizer, **about))
    refuse_another_kind(Path(args.trace))
    with writing(args.trace, "give --trace another path"), signals.deferred():
        write_atomically(Path(args.trace).resolve(), html.encode())
    note(f"Wrote {args.trace}; open it in a browser. It holds your prompt and the reply.")


def _print_statistics(args: ReplySettings, reply: Reply) -> None:
    if reply.interrupted and args.mode != "chat":
        return
    if reply.interrupted:
        note("Stopped.")
    elif reply.finish_reason == "length" and not reply.flaw:
        say(f"The reply was cut {reply.why_cut}.")
    if not reply.picks:
        return
    line = f"Prompt: {len(reply.prompt_ids):,} tokens in {reply.prefill_seconds:.1f} s. "
    if reply.cached_tokens:
        line += f"A stored prefix saved {reply.cached_tokens:,}. "
    line += f"Reply: {len(reply.tokens):,} tokens"
    if reply.passes:
        line += f" at {reply.speed:.1f} tokens/s"
    sampler = reply.request.sampler
    note(line + (f", seed {sampler.seed}." if sampler.temp else "."))
    drafts = "none"
    if reply.drafted:
        drafts = (
            f"{reply.accepted:,} of {reply.drafted:,} guesses accepted, "
            f"{reply.passes:,} passes, {1 + reply.accepted / reply.passes:.2f} tokens per pass"
        )
    note(f"Drafts: {drafts}, with --drafter {args.drafter}.")


def exit_status(reply: Reply) -> int:
    verdict = reply.compare["verdict"] if reply.compare else None
    if reply.interrupted or verdict == "interrupted":
        return INTERRUPTED
    return 1 if verdict == "bug" or reply.flaw else 0
