"""`--edit`: have the model write each file or part out again with a change, and show the diff.

Nearly all of such a reply is a copy, which is where prompt lookup is fastest.
"""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import prompt_lookup as pl
from prompt_lookup.cli import setup
from prompt_lookup.cli.command import harmless, note, say, to_stderr
from prompt_lookup.cli.inputs import Inputs
from prompt_lookup.cli.results import answer, exit_status, print_json
from prompt_lookup.cli.settings import Settings
from prompt_lookup.cli.texts import join
from prompt_lookup.editing import guards, saving
from prompt_lookup.editing.document import Document
from prompt_lookup.editing.ending import new_lines
from prompt_lookup.editing.lines import unified_diff
from prompt_lookup.editing.parts import Part
from prompt_lookup.editing.wording import Wording, wording_for
from prompt_lookup.engine.engine import Engine
from prompt_lookup.engine.prompts import Prompt, chat_prompt
from prompt_lookup.engine.reply import Reply
from prompt_lookup.errors import ContextFullError, InputError

_GROWTH, _SPARE = 2, 512  # the reply may have this many times the part's tokens, and these more
_COLORS = {"+": 32, "-": 31, "@": 36}


def run(args: Settings, given: Inputs, engine: Engine) -> int:
    model, tokenizer = engine.model, engine.tokenizer
    # All the prompts come first, so that a part that is too long is refused at once.
    asked = [_prompt(args, given, model, tokenizer, part) for part in given.parts]
    changes: dict[Document, list[tuple[range, list[str]]]] = {}
    replies: list[Reply] = []
    diff, written = b"", False
    try:
        for part, (wording, prompt, size) in zip(given.parts, asked, strict=True):
            if len(given.parts) > 1:
                note(f"Editing {part.name}")
            limit = args.max_tokens or _GROWTH * size + _SPARE
            limited = replace(args, max_tokens=limit, stop=wording.stop)
            # The reply continues a line that the prompt has begun.
            request = setup.request(limited, given, engine, prompt)
            replies.append(answer(args, engine, request))
            if status := exit_status(replies[-1]):
                note("Nothing is written.")
                return status
            lines = _lines_in(replies[-1], part, wording)
            changes.setdefault(part.document, []).append((part.span, lines))

        as_seen = cache(partial(_as_seen, tokenizer))
        versions = {old: old.rewritten(its, as_seen) for old, its in changes.items()}
        versions = {old: data for old, data in versions.items() if data != old.data}
        diff = _diff(versions)
        if not args.json:
            _print_diff(diff, args.color)
        if not args.force:
            for old, data in versions.items():
                _guard(old, Document(old.name, data), given.prompt, as_seen)
        written = _apply(versions, args)
        return 0
    finally:
        if args.json and replies:
            each = [
                {"edit": p.name, **r.record()} for p, r in zip(given.parts, replies, strict=False)
            ]
            print_json(
                args, replies[-1], diff=diff.decode(errors="replace"), written=written, edits=each
            )


def _prompt(
    args: Settings, given: Inputs, model: pl.Target, tokenizer: pl.Tokenizer, part: Part
) -> tuple[Wording, Prompt, int]:
    """What is asked for a part, as text and as a prompt, and the number of tokens in the part."""
    wording, context = wording_for(part, given.prompt), model.args.max_position_embeddings
    message, name = join([*given.documents, wording.message]), part.document.name
    too_long = InputError(
        f"the model's context of {context:,} tokens cannot hold {part.name} twice; edit a smaller "
        f"part, as in {name}:10-50 or {name}::FUNCTION, or use another --model"
    )
    try:
        prompt = chat_prompt(model, tokenizer, message, args.system, prefix=wording.opening)
    except ContextFullError:
        raise too_long from None
    size = len(tokenizer.encode("\n".join(part.lines)))
    if len(prompt.ids) + size >= context:
        raise too_long
    return wording, prompt, size


def _lines_in(reply: Reply, part: Part, wording: Wording) -> list[str]:
    ran_out = reply.finish_reason == "length"
    lines = new_lines(reply.text + (reply.stop_string or ""), part, wording.fence, ran_out)
    if lines is None:
        remedy = "raise --max-tokens" if ran_out else "reword --prompt"
        raise InputError(
            f"the reply ended before {part.name} did, or it is unclear where, so nothing is "
            f"written; {remedy}, or use a larger model"
        )
    return lines


def _as_seen(tokenizer: pl.Tokenizer, line: str) -> str:
    """The line after a trip through the tokenizer, which may not spell every character."""
    if line.isascii() and line.isprintable():
        return line
    return tokenizer.decode(tokenizer.encode(f"a\n{line}\na", bos=False)).lstrip()[2:-2]


def _guard(old: Document, new: Document, prompt: str, as_seen: Callable[[str], str]) -> None:
    found, kept = guards.findings(old, new, prompt), set(new.lines)
    for number, line in enumerate(old.lines, 1):
        if line not in kept and as_seen(line) != line:
            found.append(f"line {number} would lose characters that the model cannot spell")
            break
    if found:
        raise InputError(
            f"in {old.name}, {', and '.join(found)}, so nothing is written; reword --prompt, or "
            "add --force if that is right"
        )


def _diff(versions: dict[Document, bytes]) -> bytes:
    """Its paths begin at the current folder, or at the nearest one above that has all files."""
    root = Path(os.path.commonpath([Path.cwd(), *(old.path.parent for old in versions)]))
    if root != Path.cwd():
        note(f"The diff applies from {root}")
    diffs = (
        unified_diff(old.path.relative_to(root), old.data, new) for old, new in versions.items()
    )
    return b"".join(line for diff in diffs for line in diff)


def _apply(versions: dict[Document, bytes], args: Settings) -> bool:
    if not versions:
        note("The model changed nothing. Reword --prompt, or use a larger model.")
        return False
    if not (args.write or _user_agrees(list(versions), args)):
        note("Nothing is written; add --write to apply this.")
        return False
    saving.save(versions)
    note(f"Wrote {', '.join(old.name for old in versions)}.")
    return True


def _user_agrees(documents: Sequence[Document], args: Settings) -> bool:
    """Only someone at a terminal, who has just seen the diff there, is asked."""
    if args.json or not (_is_at_a_terminal() and all(map(saving.is_writable, documents))):
        return False
    to_stderr("Apply this? [y/N] ")
    if not (typed := sys.stdin.buffer.readline()):
        say("")
    return typed.strip().lower() in (b"y", b"yes")


def _is_at_a_terminal() -> bool:
    return all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr))


def _print_diff(diff: bytes, color: bool) -> None:
    if color or sys.stdout.isatty():
        for line in diff.decode(errors="replace").split("\n")[:-1]:
            shown, code = harmless(line.removesuffix("\r")), color and _COLORS.get(line[:1])
            print(f"\x1b[{code}m{shown}\x1b[0m" if code else shown)
    else:
        sys.stdout.buffer.write(diff)
    sys.stdout.flush()
