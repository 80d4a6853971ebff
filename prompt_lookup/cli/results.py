"""A reply's statistics, as a line or as JSON."""

import json
from typing import Any

from prompt_lookup.cli.command import INTERRUPTED, note
from prompt_lookup.cli.compare import compare
from prompt_lookup.cli.screen import Screen
from prompt_lookup.cli.settings import Settings
from prompt_lookup.engine.engine import Engine
from prompt_lookup.engine.reply import Reply
from prompt_lookup.engine.request import Request
from prompt_lookup.loading.hub import default_model
from prompt_lookup.system.machine import hardware, versions


def answer(args: Settings, engine: Engine, request: Request) -> Reply:
    """The last two steps of main.py, for a chat or an edit, which takes them again and again."""
    reply = Reply(request)
    with Screen(args, engine.tokenizer, reply) as screen:
        for piece in engine.stream(reply):
            screen.show(piece)
    print_results(args, engine, reply)
    return reply


def print_json(args: Settings, reply: Reply, **more: Any) -> None:
    made_by = provenance(args, seed=reply.request.sampler.seed)
    print(json.dumps(reply.record() | made_by | more), flush=True)


def provenance(args: Settings, **choices: Any) -> dict[str, Any]:
    """What made a reply, for its JSON. `choices` are those that may differ from reply to reply."""
    made_by = {"model": args.model or default_model(), "drafter": args.drafter, **choices}
    return made_by | {"versions": versions(), "hardware": hardware()}


def print_results(args: Settings, engine: Engine, reply: Reply) -> None:
    """All that follows a reply's text: the statistics, and what --compare and --json add."""
    _print_statistics(args, reply)
    if args.compare:
        compare(engine, reply)
    if args.json and not args.edit:
        print_json(args, reply)


def _print_statistics(args: Settings, reply: Reply) -> None:
    limit = reply.request.max_tokens
    if reply.interrupted and not args.chat:
        return
    if reply.interrupted:
        note("Stopped.")
    elif reply.finish_reason == "length" and len(reply.tokens) == limit:
        note(f"The reply was cut at the limit of {limit} tokens; raise --max-tokens.")
    elif reply.finish_reason == "length":
        note("The reply was cut because the model's context is full; use a shorter prompt.")
    if not reply.picks:
        return
    line = f"Prompt: {len(reply.prompt_ids):,} tokens in {reply.prefill_seconds:.1f} s. "
    line += f"Reply: {len(reply.tokens):,} tokens"
    if reply.passes:
        line += f" at {reply.speed:.1f} tokens/s"
    note(line + (f", seed {reply.request.sampler.seed}." if args.temp else "."))
    if reply.drafted:
        note(
            f"Drafts: {reply.accepted:,} of {reply.drafted:,} guesses kept, "
            f"{reply.passes:,} passes, {1 + reply.accepted / reply.passes:.2f} tokens per pass."
        )


def exit_status(reply: Reply) -> int:
    verdict = reply.compare["verdict"] if reply.compare else None
    if reply.interrupted or verdict == "interrupted":
        return INTERRUPTED
    return 1 if verdict == "bug" else 0
