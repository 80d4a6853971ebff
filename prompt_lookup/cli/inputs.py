"""Read the files and stdin that the flags name, and load the model.

The inputs are read first, so that a mistake in them is reported without waiting for the model.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Any

import prompt_lookup as pl
from prompt_lookup.cli import ranks, texts
from prompt_lookup.cli.clashes import input_paths, stdin_readers
from prompt_lookup.cli.drafting import find_drafter
from prompt_lookup.cli.settings import DecodingSettings, ModelSettings, flag_name
from prompt_lookup.cli.stderr import note_later
from prompt_lookup.core.errors import writing
from prompt_lookup.engine.query import Query
from prompt_lookup.trace.page import refuse_another_kind

if TYPE_CHECKING:
    from prompt_lookup.core.runner import Runner


@dataclass(frozen=True)
class Inputs:
    prompt: str
    files: list[texts.File]  # from --file
    query: Query  # the settings, without any prompt or messages
    sources: list[str]  # the texts of --draft-from
    drafter: tuple[type[pl.Drafter], dict[str, object]]  # its class and its arguments

    def after_files(self, text: str) -> str:
        """Return one message that holds the files and then this text."""
        n_named = 0 if self.query.raw else len(self.files)
        return texts.join([*texts.named(self.files, among=n_named), text])


def gather(args: DecodingSettings) -> Inputs:
    flags = vars(args)  # not every mode has every flag
    files = texts.read_files(flags.get("file", ()))
    sources = [file.text for file in texts.read_files(args.draft_from)]
    prompt = flags.get("prompt") or ""
    prompt = texts.read_files(["-"])[0].text if prompt == "-" else texts.checked(prompt)
    for name in ("system", "prefill_response"):
        texts.checked(flags.get(name) or "")
    if trace := flags.get("trace"):
        check_output(trace, "--trace", args)
        refuse_another_kind(Path(trace))
    drafter = find_drafter(args.drafter, flags)
    _note_surprises(args, files, drafter[0])
    return Inputs(prompt, files, _query(args), sources, drafter)


def _query(args: DecodingSettings) -> Query:
    """Most flags have the name of their setting, and the others are renamed here."""
    settings: dict[str, Any] = vars(args) | {"prompt": None}
    if settings.get("json_schema") is not None:
        settings["json_schema"] = texts.read_schema(settings["json_schema"])
    settings["logit_bias"] = {token: x for bias in args.logit_bias for token, x in bias.items()}
    off = {"enable_thinking": False} if args.no_thinking else {}
    settings["chat_template_kwargs"] = {**(args.chat_template_config or {}), **off}
    return Query().updated(settings)


def load_model(args: ModelSettings) -> tuple[Runner, pl.Tokenizer]:
    if args.distributed:
        model, tokenizer = ranks.load(args)
    else:
        model, tokenizer = pl.load(args.model, args.dtype, args.pure_mlx, args.adapter_path)
    from prompt_lookup.core.runner import with_context  # here, because it imports NumPy

    return with_context(model, args.context), tokenizer


def check_output(name: str, flag: str, args: DecodingSettings) -> None:
    """Refuse a file that cannot be written, or that this command reads."""
    path = Path(name).resolve()
    inputs = [*input_paths(vars(args)), args.drafter.rpartition(":")[0]]
    inputs += [each.partition(":")[0] for each in inputs]  # a path may name a part of a file
    with writing(name, f"give {flag} another path"):
        if str(path) in [os.path.realpath(each) for each in inputs if each]:
            raise OSError(0, "this command reads it")
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise OSError(0, "it is read-only, or not a file")
        TemporaryFile(dir=path.parent).close()


def _note_surprises(
    args: DecodingSettings, files: list[texts.File], drafter: type[pl.Drafter]
) -> None:
    for file in files:
        if not file.text.strip():
            note_later(f"{file.name} is empty, so the model gets nothing from it.")
    if args.temp == 0 and (args.top_p < 1 or args.top_k or args.min_p):
        note_later("--top-p, --top-k and --min-p have no effect until --temp is above 0.")
    unused = ["no_prior"] * (args.drafter != "auto")
    unused += ["n_draft", "ngram_max", "ngram_min", "draft_from"] * (args.drafter == "none")
    for name in unused:
        if vars(args)[name] != getattr(DecodingSettings, name):
            note_later(f"{flag_name(name)} has no effect with --drafter {args.drafter}.")
    if args.draft_from and args.drafter != "none" and drafter.add_source is pl.Drafter.add_source:
        note_later(f"--draft-from has no effect, since {drafter.__name__} has no add_source.")
    by_name = {"/dev/stdin", "/dev/fd/0"} & {*input_paths(vars(args))}
    is_used = stdin_readers(vars(args)) or by_name or args.distributed  # mlx.launch pipes to stdin
    if not is_used:  # a pipe may be slow to fill, so it is checked as late as possible
        message = "The model has not seen what is on stdin; add --file - to give it that."
        note_later(message, texts.stdin_has_input)
