"""What main.py hands over to when the job is more than one prompt and its reply."""

from __future__ import annotations

from collections.abc import Callable

import prompt_lookup as pl
from prompt_lookup.cli import chat, edit, serve
from prompt_lookup.cli.inputs import Inputs
from prompt_lookup.cli.reply import Answer
from prompt_lookup.cli.settings import Settings


def converse(
    settings: Settings, given: Inputs, model: pl.Target, tokenizer: pl.Tokenizer, answer: Answer
) -> int:
    """One reply after another, from one decoder."""
    job = chat.run if settings.chat else edit.run
    return job(settings, given, model, tokenizer, answer)


def answer_many(
    settings: Settings,
    given: Inputs,
    model: pl.Target,
    tokenizer: pl.Tokenizer,
    new_drafter: Callable[[], pl.Drafter],
) -> int:
    """Independent requests, each with a drafter of its own."""
    return serve.run(settings, given, model, tokenizer, new_drafter)
