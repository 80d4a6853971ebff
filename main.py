#!/usr/bin/env python3
"""Answer a prompt: python main.py "Why is the sky blue?"

The default drafter, `auto`, weighs many matches at once and sizes each draft for your machine.
`--drafter lookup` runs the plain rule that decoder.py shows.
"""

from prompt_lookup.cli import flags, modes
from prompt_lookup.cli.command import command
from prompt_lookup.cli.settings import PromptSettings


@command  # reports bad input in one line, and exits with the status that is returned
def main() -> int:
    args = flags.parse()  # prompt_lookup/cli/settings.py lists the flags
    if not isinstance(args, PromptSettings):  # another mode, such as --chat or --serve
        return modes.run(args)

    # 1. Read the prompt and any files, and load model.py's Mistral with its tokenizer.
    inputs, model, tokenizer = modes.load(args)

    # These imports need MLX. They come late so that --help and a mistyped flag answer at once.
    from prompt_lookup.cli import from_flags, results
    from prompt_lookup.cli.screen import Screen
    from prompt_lookup.engine.building import build_request
    from prompt_lookup.extensions.decoder import ExtendedDecoder

    # 2. Encode the prompt in the model's chat template, and apply --temp, --max-tokens and so on.
    request = build_request(inputs.query, model, tokenizer)

    # 3. Make the decoder. This is decoder.py's PromptLookupDecoder, subclassed to add input checks,
    #    JSON schemas and cache reuse. The drafter decides how fast the reply comes, never its text.
    drafter = from_flags.drafter(args, inputs, model, tokenizer)
    decoder = ExtendedDecoder(model, drafter, request.sampler, request.grammar)
    decoder.last_cache = from_flags.prompt_cache(args, model, request.checkpoints)

    # 4. Print each pass's tokens: the guesses that were accepted, and one token more.
    with Screen(args, model, tokenizer, request) as screen:
        for step in decoder.steps(request.prompt_ids, request.max_tokens, screen.on_wait):
            screen.show(step)
            if screen.reply.stop_string:
                break

    # 5. Print the speed, and how many guesses were accepted.
    results.print_results(args, model, tokenizer, screen.reply)
    return results.exit_status(screen.reply)


if __name__ == "__main__":
    main()
