"""`--serve`: its flags, its socket and what it prints. The server is in prompt_lookup/server/."""

from __future__ import annotations

import json
from argparse import ArgumentParser
from ipaddress import ip_address
from typing import TYPE_CHECKING

import prompt_lookup as pl
from prompt_lookup import ranges
from prompt_lookup.cli.command import INTERRUPTED, do_chores, ranged, release_notes, say
from prompt_lookup.cli.inputs import Inputs
from prompt_lookup.cli.listening import HOST, KEY_VARIABLE, PORT, api_key
from prompt_lookup.cli.settings import CACHE_GB, PARALLEL, Settings
from prompt_lookup.ranges import Range

if TYPE_CHECKING:
    from prompt_lookup.batching.batch import Batch


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add(
        "--serve", action="store_true", help="answer requests in OpenAI's and Anthropic's protocols"
    )
    add("--host", metavar="H", help=f"default: {HOST}; any but loopback needs --api-key")
    add("--port", type=ranged(Range(int, 0, 65535)), metavar="P", help=f"default: {PORT}")
    add("--api-key", metavar="K", help=f"the key that requests must give (or {KEY_VARIABLE})")
    add(
        "--cache-memory",
        type=ranged(Range(float, 0, 10_000)),
        metavar="GB",
        help=f"for running replies' caches, and as much for earlier ones' (default: {CACHE_GB:g})",
    )
    add(
        "--parallel",
        type=ranged(ranges.PARALLEL),
        metavar="N",
        help=f"how many replies share a pass, also for --batch (default: {PARALLEL})",
    )


def run(
    args: Settings,
    given: Inputs,
    model: pl.Target,
    tokenizer: pl.Tokenizer,
    batch: Batch,
) -> int:
    from prompt_lookup.loading.hub import default_model
    from prompt_lookup.server.app import Options, serve

    assert given.listener
    host, port = given.listener.getsockname()[:2]
    options = Options(
        name=args.model or default_model(),
        sampling=args.sampling,
        max_tokens=args.max_tokens,
        api_key=api_key(args),
        hosts=(host, args.host or host) if ip_address(host).is_loopback else None,
    )
    shown = HOST if ip_address(host).is_unspecified else f"[{host}]" if ":" in host else host
    url = f"http://{shown}:{port}/v1"
    body = json.dumps({"messages": [{"role": "user", "content": "Hello"}]})
    key = " -H 'Authorization: Bearer YOUR_KEY'" if options.api_key else ""

    def announce() -> None:
        say(f"Serving {options.name} at {url}")
        release_notes()
        if not args.quiet:
            say(f"curl {url}/chat/completions -H 'Content-Type: application/json'{key} -d '{body}'")

    serve(model, tokenizer, batch, options, given.listener, announce, do_chores)
    return INTERRUPTED
