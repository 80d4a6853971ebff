#!/usr/bin/env python3
"""The whole path from a prompt to its reply: python main.py --prompt "..."

By default it drafts with `auto`, which weighs many matches at once and guesses only as much as
pays on your machine; `--drafter lookup` runs the plain search that decoder.py shows."""

from __future__ import annotations

from functools import partial

import prompt_lookup as pl  # its names load when first used, so --help does not wait for MLX
from prompt_lookup.cli import drafting, flags, inputs, modes, ranks
from prompt_lookup.cli.command import run_command
from prompt_lookup.cli.reply import Reply, exit_status, print_results
from prompt_lookup.cli.screen import Screen
from prompt_lookup.cli.settings import Settings


def run() -> int:
    settings = flags.parse()
    ranks.join(settings)  # with --distributed, only the first machine goes on from here
    given = inputs.gather(settings)  # files and stdin come first, so that mistakes show at once

    # 1. Load the model. In a program of your own, this is pl.load(name).
    model, tokenizer = modes.load(settings)

    # 2. Choose a drafter, which decides only how soon the reply comes.
    #    To try a rule of your own, put it here: new_drafter = lambda: pl.PromptLookup(n_draft=4)
    new_drafter = drafting.drafter_maker(settings, given, model, tokenizer)
    if settings.asks_many:  # --serve, --batch or --report
        return modes.answer_many(settings, given, model, tokenizer, new_drafter)

    # 3. Build the decoder. The sampler and the grammar decide what the reply is.
    sampler = pl.Sampler(**settings.sampling)
    grammar = None if given.schema is None else pl.Grammar(tokenizer, given.schema)
    decoder = pl.PromptLookupDecoder(model, new_drafter(), sampler, grammar)
    decoder = modes.with_prompt_cache(decoder, settings)  # unchanged, without --prompt-cache
    if settings.chat or settings.edit:  # these make their own prompts, and call `answer` for each
        answer_one = partial(answer, decoder, tokenizer)
        return modes.converse(settings, given, model, tokenizer, answer_one)

    # 4. Encode the prompt, in the chat layout that the model was trained on.
    tokenizer.check_length(given.text, model.args.max_position_embeddings)
    if inputs.is_raw(settings, tokenizer):
        prompt_ids = tokenizer.encode(given.text)
    else:
        prompt_ids = tokenizer.encode_chat(given.text, settings.system)
    return exit_status(answer(decoder, tokenizer, settings, prompt_ids))


def answer(
    decoder: pl.PromptLookupDecoder, tokenizer: pl.Tokenizer, settings: Settings, ids: list[int]
) -> Reply:
    # 5. Stream the reply. A piece is what one pass yields: the kept guesses, and one token more.
    reply = Reply(ids)
    stream = partial(pl.stream_text, tokenizer=tokenizer, prompt_ids=ids, **settings.text_options)
    with Screen(settings, tokenizer, reply) as screen:
        for piece in stream(decoder=decoder, progress=screen.progress):
            reply.add(piece)
            screen.show(piece)

    # 6. Print the statistics. With --compare, that streams the reply again with no drafts.
    print_results(settings, reply, decoder, stream)
    return reply


def main() -> None:
    run_command(run)


if __name__ == "__main__":
    main()
