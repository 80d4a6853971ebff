"""A reply's statistics, as a line or as JSON."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from typing import Any

import prompt_lookup as pl
from prompt_lookup.cli.command import INTERRUPTED, note
from prompt_lookup.cli.settings import Settings
from prompt_lookup.tally import Tally


class Reply(Tally):
    def print_json(self, args: Settings, **more: Any) -> None:
        print(json.dumps(self.record() | provenance(args, seed=args.seed) | more), flush=True)


def provenance(args: Settings, **choices: Any) -> dict[str, Any]:
    """What made a reply, for its JSON. `choices` are those that may differ from reply to reply."""
    from prompt_lookup.loading.hub import default_model
    from prompt_lookup.machine import hardware, versions

    made_by = {"model": args.model or default_model(), "drafter": args.drafter, **choices}
    return made_by | {"versions": versions(), "hardware": hardware()}


Answer = Callable[[Settings, list[int]], Reply]  # main.py's `answer`, given its decoder


def print_results(
    args: Settings,
    reply: Reply,
    decoder: pl.PromptLookupDecoder,
    stream: Callable[..., Iterable[pl.Piece]],
) -> None:
    """All that follows a reply's text: the statistics, and what --compare and --json add."""
    from prompt_lookup.cli.compare import compare  # here, because it imports this file

    _print_statistics(args, reply)
    if args.compare:
        compare(reply, decoder, stream)
    if args.json and not args.edit:
        reply.print_json(args)


def _print_statistics(args: Settings, reply: Reply) -> None:
    if reply.interrupted and not args.chat:
        return
    if reply.interrupted:
        note("Stopped.")
    elif reply.finish_reason == "length" and len(reply.tokens) == args.token_limit:
        note(f"The reply was cut at the limit of {args.token_limit} tokens; raise --max-tokens.")
    elif reply.finish_reason == "length":
        note("The reply was cut because the model's context is full; use a shorter prompt.")
    if not reply.picks:
        return
    line = f"Prompt: {len(reply.prompt_ids):,} tokens in {reply.prefill_seconds:.1f} s. "
    line += f"Reply: {len(reply.tokens):,} tokens"
    if reply.passes:
        line += f" at {reply.speed:.1f} tokens/s"
    note(line + (f", seed {args.seed}." if args.temp else "."))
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
