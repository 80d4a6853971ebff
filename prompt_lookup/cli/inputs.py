"""All that the flags point to: files, stdin, the user's drafter and the server's port.

It is gathered before the model loads, so that no mistake has to wait for that.
"""

from __future__ import annotations

from dataclasses import dataclass
from socket import socket
from typing import Any

import prompt_lookup as pl
from prompt_lookup.cli import listening, texts
from prompt_lookup.cli.command import be_quiet, note, note_later
from prompt_lookup.cli.document import Document
from prompt_lookup.cli.drafting import find_drafter
from prompt_lookup.cli.settings import Settings
from prompt_lookup.errors import InputError


@dataclass(frozen=True)
class Inputs:
    prompt: str
    documents: list[str]  # the texts of --file
    sources: list[str]  # the texts of --draft-from
    schema: Any
    drafter: tuple[Any, dict[str, Any]]  # its class, and the arguments for that
    document: Document | None  # the file to edit
    listener: socket | None

    @property
    def text(self) -> str:
        """The user's whole message."""
        return texts.join([*self.documents, self.prompt])


def gather(settings: Settings) -> Inputs:
    if settings.quiet:
        be_quiet()
    documents, sources = texts.read_files(settings.file), texts.read_files(settings.draft_from)
    is_piped = settings.prompt == "-"
    prompt = texts.read_files(["-"])[0] if is_piped else texts.checked(settings.prompt or "")
    texts.checked(settings.system or "")
    if settings.chat:
        texts.stdin()
    elif not settings.serve:
        message = prompt if settings.edit else texts.join([*documents, prompt])
        if not message.strip():
            raise InputError("the prompt is empty; give it some text")
    _note_surprises(settings, documents)
    return Inputs(
        prompt,
        documents,
        sources,
        document=Document(settings.edit, settings.write) if settings.edit else None,
        schema=None if settings.json_schema is None else texts.read_schema(settings.json_schema),
        drafter=find_drafter(settings.drafter, settings),
        listener=listening.listen(settings) if settings.serve else None,
    )


def _note_surprises(settings: Settings, documents: list[str]) -> None:
    for path, text in zip(settings.file, documents, strict=True):
        if not text.strip():
            name = "stdin" if path == "-" else path
            note_later(f"{name} is empty, so the model gets nothing from it.")
    if settings.temp == 0 and (settings.top_p < 1 or settings.top_k or settings.min_p):
        note_later("--top-p, --top-k and --min-p have no effect until --temp is above 0.")
    by_name = {"/dev/stdin", "/dev/fd/0"} & {*settings.file, *settings.draft_from}
    if not (settings.stdin_readers or by_name) and texts.stdin_has_input():
        note_later("The model has not seen what is on stdin; add --file - to give it that.")


def is_raw(settings: Settings, tokenizer: pl.Tokenizer) -> bool:
    """Whether the text goes to the model as it is, with no chat layout."""
    if tokenizer.has_layout or settings.raw or settings.system:
        return settings.raw
    note("The model has no chat template, so it continues the text, as with --raw.")
    return True
