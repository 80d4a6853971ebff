"""All that the flags point to: files, stdin, the user's drafter and the server's port.

It is gathered before the model loads, so that no mistake has to wait for that.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from socket import socket
from tempfile import TemporaryFile
from typing import Any

import prompt_lookup as pl
from prompt_lookup.cli import listening, texts
from prompt_lookup.cli.batch_input import BatchInput
from prompt_lookup.cli.batch_output import Output
from prompt_lookup.cli.command import at_end
from prompt_lookup.cli.drafting import find_drafter
from prompt_lookup.cli.settings import Settings, spelt
from prompt_lookup.cli.stderr import be_quiet, note, note_later
from prompt_lookup.core.errors import InputError, writing
from prompt_lookup.editing.checking import check_syntax
from prompt_lookup.editing.parts import Part, find_parts, path_and_selector
from prompt_lookup.editing.saving import is_writable
from prompt_lookup.editing.tree_sitter_outline import WHEELS, is_installed
from prompt_lookup.trace.page import refuse_another_kind


@dataclass(frozen=True)
class Inputs:
    prompt: str
    files: list[texts.File]  # those of --file
    documents: list[str]  # their texts, as the model is to get them
    sources: list[str]  # the texts of --draft-from
    schema: Any
    drafter: tuple[type[pl.Drafter], dict[str, object]]  # its class, and the arguments for that
    parts: list[Part]  # what to edit
    listener: socket | None
    requests: BatchInput | None  # the file of --batch
    output: Output | None

    @property
    def text(self) -> str:
        """The user's whole message."""
        return texts.join([*self.documents, self.prompt])


def gather(settings: Settings) -> Inputs:
    if settings.quiet:
        be_quiet()
    files = [*map(texts.File, settings.file, texts.read_files(settings.file))]
    documents = texts.named(files, among=0 if settings.raw else len(files))
    sources = texts.read_files(settings.draft_from)
    is_piped = settings.prompt == "-"
    prompt = texts.read_files(["-"])[0] if is_piped else texts.checked(settings.prompt or "")
    texts.checked(settings.system or "")
    texts.checked(settings.prefill_response or "")
    if settings.chat:
        texts.stdin()
    elif settings.mode in ("", "edit"):
        message = prompt if settings.edit else texts.join([*documents, prompt])
        if not message.strip():
            raise InputError("the prompt is empty; give it some text")
    _note_surprises(settings, files)
    if settings.trace:
        check_output(settings.trace, "--trace", settings)
        refuse_another_kind(Path(settings.trace))
    kind, options = find_drafter(settings.drafter, vars(settings))
    ignores_sources = settings.drafter != "none" and kind.add_source is pl.Drafter.add_source
    if settings.draft_from and ignores_sources:
        note_later(f"--draft-from has no effect, since {kind.__name__} has no add_source.")
    schema = None if settings.json_schema is None else texts.read_schema(settings.json_schema)
    requests = BatchInput(settings.batch, prompt) if settings.batch else None
    output = None
    if requests and settings.output:
        check_output(settings.output, "--output", settings)
        output = Output(settings, prompt, schema)
    return Inputs(
        prompt,
        files,
        documents,
        sources,
        parts=_parts_to_edit(settings),
        schema=schema,
        drafter=(kind, options),
        listener=listening.listen(settings) if settings.serve else None,
        requests=requests,
        output=output,
    )


def check_output(name: str, flag: str, settings: Settings) -> None:
    """Refuse a file that cannot be written, or that this command reads."""
    path = Path(name).resolve()
    inputs = [*settings.file, *settings.draft_from, settings.json_schema, settings.remember]
    inputs += [settings.drafter.rpartition(":")[0]]
    inputs += [settings.batch, *settings.edit, *(part.partition(":")[0] for part in settings.edit)]
    with writing(name, f"give {flag} another path"):
        if path in [Path(each).resolve() for each in inputs if each]:
            raise OSError(0, "this command reads it")
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise OSError(0, "it is read-only, or not a file")
        TemporaryFile(dir=path.parent).close()


def _parts_to_edit(settings: Settings) -> list[Part]:
    def read(path: str) -> bytes:
        if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
            raise InputError(f"{path} is not a regular file; give --edit a text file")
        texts.as_text(data := texts.read_bytes(path), path)
        return data

    if settings.edit:
        from prompt_lookup.editing import backups  # here, since it needs the requirements

        paths = [Path(os.path.realpath(path_and_selector(name)[0])) for name in settings.edit]
        at_end.enter_context(backups.locked(paths))
        backups.recover(paths, may_write=settings.write)
    if settings.check:
        check_syntax(settings.check)
    parts = find_parts(settings.edit, read)
    for old in dict.fromkeys(part.document for part in parts):
        if old.language in WHEELS and not is_installed(old.language):
            note_later(f'Without the extra "edit", the syntax of {old.name} is not checked.')
    for document in (part.document for part in parts):
        if settings.write and not is_writable(document):
            raise InputError(
                f"{document.name} or its folder is read-only; mend that, or drop --write"
            )
    return parts


def _note_surprises(settings: Settings, files: list[texts.File]) -> None:
    for file in files:
        if not file.text.strip():
            note_later(f"{file.name} is empty, so the model gets nothing from it.")
    if settings.temp == 0 and (settings.top_p < 1 or settings.top_k or settings.min_p):
        note_later("--top-p, --top-k and --min-p have no effect until --temp is above 0.")
    idle = ["no_prior"] * (settings.drafter != "auto")
    idle += ["n_draft", "ngram_max", "ngram_min", "draft_from"] * (settings.drafter == "none")
    for name in idle:
        if name in settings.stated:
            note_later(f"{spelt(name)} has no effect with --drafter {settings.drafter}.")
    by_name = {"/dev/stdin", "/dev/fd/0"} & {*settings.file, *settings.draft_from, settings.batch}
    is_used = settings.stdin_readers or by_name or settings.distributed  # mlx.launch pipes to it
    if not is_used:  # a pipe may be slow to fill, so look as late as we can
        message = "The model has not seen what is on stdin; add --file - to give it that."
        note_later(message, texts.stdin_has_input)


def is_raw(settings: Settings, tokenizer: pl.Tokenizer) -> bool:
    """Whether the text goes to the model as it is, with no chat template."""
    needs_one = settings.system or settings.template_options or settings.prefill_response
    if tokenizer.has_chat_template or settings.raw or needs_one:
        return settings.raw
    note("The model has no chat template, so it continues the text, as with --raw.")
    return True
