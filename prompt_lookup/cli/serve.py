"""`--serve`: start the server in prompt_lookup/server/, and print its address and log."""

import json
from ipaddress import ip_address

from prompt_lookup.cli import from_flags
from prompt_lookup.cli.command import INTERRUPTED, run_idle_hooks
from prompt_lookup.cli.inputs import gather, load_model
from prompt_lookup.cli.listening import api_key, listen
from prompt_lookup.cli.settings import ServeSettings
from prompt_lookup.cli.stderr import never_waiting_for_stderr, release_notes, say
from prompt_lookup.loading.hub import default_model
from prompt_lookup.system import signals


def run(args: ServeSettings) -> int:
    given = gather(args)
    listener = listen(args)
    model, tokenizer = load_model(args)
    from prompt_lookup.server.app import Options, serve  # `listen` has checked for its libraries

    host, port = listener.getsockname()[:2]
    options = Options(
        name=args.model or default_model(),
        defaults=given.query,
        api_key=api_key(args),
        hosts=(host, args.host) if ip_address(host).is_loopback else None,
        origins=args.allowed_origins,
        control_tokens=args.control_tokens,
    )
    shown = ServeSettings.host if ip_address(host).is_unspecified else host
    url = f"http://[{shown}]:{port}/v1" if ":" in shown else f"http://{shown}:{port}/v1"
    body = json.dumps({"messages": [{"role": "user", "content": "Hello"}]})
    key = " -H 'Authorization: Bearer YOUR_KEY'" if options.api_key else ""

    def announce() -> None:
        say(f"Serving {options.name} at {url}")
        release_notes()
        if not args.quiet:
            say(f"curl {url}/chat/completions -H 'Content-Type: application/json'{key} -d '{body}'")

    def between_passes() -> None:
        signals.check()
        run_idle_hooks()

    engine = from_flags.engine(args, given, model, tokenizer)
    # Signals are handled between passes, because a library might swallow an exception that is
    # raised inside one.
    with never_waiting_for_stderr(), signals.deferred():
        serve(engine, options, listener, announce, between_passes)
    return INTERRUPTED
