#!/usr/bin/env python3
"""The whole path from a prompt to its reply: python main.py --prompt "..."

By default it drafts with `auto`, which weighs many matches at once and guesses only as much as
pays on your machine; `--drafter lookup` runs the plain search that decoder.py shows."""

from prompt_lookup.cli import flags, inputs, ranks
from prompt_lookup.cli.command import run_command


def run() -> int:
    settings = flags.parse()
    ranks.join(settings)  # with --distributed, only the first machine goes on from here
    given = inputs.gather(settings)  # files and stdin come first, so that mistakes show at once

    # These import MLX, which --help and a mistaken flag should not have to wait for.
    from prompt_lookup.cli import modes, setup
    from prompt_lookup.cli.results import exit_status, print_results
    from prompt_lookup.cli.screen import Screen
    from prompt_lookup.engine.prompts import raw_prompt
    from prompt_lookup.engine.reply import Reply

    # 1. Load the model. In a program of your own, this is prompt_lookup.load(name).
    model, tokenizer = setup.load(settings)

    # 2. Choose a drafter, which decides only how soon the reply comes. To try a rule of your own,
    #    give --drafter FILE.py:CLASS. The engine runs decoder.py's four steps with it.
    drafting = setup.drafting(settings, given, model, tokenizer)
    engine = setup.engine(settings, model, tokenizer, drafting)
    if settings.mode:  # --chat, --edit, --batch, --serve or --report
        return modes.run(settings, given, engine)

    # 3. Encode the prompt, with the chat template that the model was trained on.
    if inputs.is_raw(settings, tokenizer):
        prompt = raw_prompt(model, tokenizer, given.text)
    else:
        prompt = setup.prompt(settings, engine, given.text)

    # 4. Make the request. Its sampler, grammar and limits decide what the reply is.
    reply = Reply(setup.request(settings, given, engine, prompt))

    # 5. Stream the reply. A piece is what one pass yields: the kept guesses, and one token more.
    with Screen(settings, tokenizer, reply) as screen:
        for piece in engine.stream(reply):
            screen.show(piece)

    # 6. Print the statistics. With --compare, that makes the reply again with no drafts.
    print_results(settings, engine, reply)
    return exit_status(reply)


def main() -> None:
    run_command(run)


if __name__ == "__main__":
    main()
