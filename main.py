#!/usr/bin/env python3
"""The whole path from a prompt to its reply: python main.py --prompt "..."

By default it drafts with `auto`, which weighs many matches at once and guesses only as much as
pays on your machine. `--drafter lookup` runs the plain rule that decoder.py shows.
"""

from __future__ import annotations

import prompt_lookup as pl  # it imports MLX only when that is needed, so --help is quick
from prompt_lookup.cli import flags, inputs, modes
from prompt_lookup.cli.command import run_command
from prompt_lookup.cli.settings import Settings


def run() -> int:
    args = flags.parse()
    if args.mode or args.distributed:  # a mode is --chat, --edit, --batch, --serve and so on
        return modes.run(args, answer)
    given = inputs.gather(args)  # the prompt and the files come first, so mistakes show at once

    # 1. Load the model, which is model.py's Mistral, and its tokenizer.
    model, tokenizer = pl.load(args.model, args.dtype, args.pure_mlx, args.adapter_path)
    return answer(args, given, model, tokenizer)


def answer(args: Settings, given: inputs.Inputs, model: pl.Target, tokenizer: pl.Tokenizer) -> int:
    from prompt_lookup.chat.prompts import chat_prompt, raw_prompt
    from prompt_lookup.cli import from_flags, results
    from prompt_lookup.cli.screen import Screen
    from prompt_lookup.core.runner import with_context
    from prompt_lookup.decoder import PromptLookupDecoder  # this is a link to ./decoder.py

    model = with_context(model, args.context)  # --context may lower the model's own

    # 2. Encode the prompt, in the chat template that the model was trained on.
    if inputs.is_raw(args, tokenizer):
        prompt = raw_prompt(model, tokenizer, given.text)
    else:
        prompt = chat_prompt(
            model,
            tokenizer,
            given.text,
            args.system,
            prefix=args.prefill_response or "",
            options=args.template_options,
        )

    # 3. Make the decoder. The request's sampler, grammar and limits decide what the reply is.
    #    The drafter decides only how soon it comes, so you may put one of your own here.
    request = from_flags.request(args, given, model, tokenizer, prompt)
    drafter = from_flags.drafter(args, given, model, tokenizer)
    decoder = PromptLookupDecoder(model, drafter, request.sampler, request.grammar)
    if args.prompt_cache:
        decoder.last_cache = from_flags.prompt_cache(args, model, request.checkpoints)

    # 4. Print what each pass yields: the guesses that were kept, and one token more.
    #    On a GPU, the screen holds that back until `on_wait`, when the next pass is running.
    with Screen(args, model, tokenizer, request) as screen:
        for step in decoder.steps(prompt.ids, request.max_tokens, screen.on_wait):
            screen.show(step)
            if screen.reply.stop_string:
                break

    # 5. Print the statistics. With --compare, that makes the reply again with no drafts.
    results.print_results(args, model, tokenizer, screen.reply)
    return results.exit_status(screen.reply)


def main() -> None:
    run_command(run)


if __name__ == "__main__":
    main()
