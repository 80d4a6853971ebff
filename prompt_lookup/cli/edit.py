"""`--edit`: have the model write a file out again with a change, and show what differs.

Nearly all of such a reply is a copy, which is where prompt lookup is fastest.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from dataclasses import replace

import prompt_lookup as pl
from prompt_lookup.cli.command import harmless, note
from prompt_lookup.cli.document import Document
from prompt_lookup.cli.inputs import Inputs
from prompt_lookup.cli.reply import Answer, exit_status
from prompt_lookup.cli.settings import Settings
from prompt_lookup.cli.texts import join
from prompt_lookup.errors import InputError

# Small models follow it best when it comes after the file.
_ORDER = "Rewrite this file with one change: {}\nKeep everything else exactly as it is."
_GROWTH, _SPARE = 2, 512  # the reply may have this many times the file's tokens, and these more
_LANGUAGES = {"py": "python", "js": "javascript", "ts": "typescript", "md": "markdown", "txt": ""}
_COLORS = {"+": 32, "-": 31, "@": 36}


def run(
    args: Settings, given: Inputs, model: pl.Target, tokenizer: pl.Tokenizer, answer: Answer
) -> int:
    document = given.document
    assert document
    suffix = re.sub(r"\W", "", document.path.suffix)
    language = _LANGUAGES.get(suffix, suffix)
    fence = fence_for(document.text, language)
    opening = f"{fence}{language}\n"
    order = _ORDER.format(given.prompt.strip())
    request = join([*given.documents, f"{opening}{document.text}\n{fence}", order])

    context = model.args.max_position_embeddings
    tokenizer.check_length(request, context)
    prompt_ids = tokenizer.encode_chat(request, args.system, prefix=opening)
    size = len(tokenizer.encode(document.text))
    if len(prompt_ids) + size >= context:
        raise InputError(
            f"{document.name} has {size:,} tokens, and the model's context of {context:,} cannot "
            "hold it twice; edit a smaller file, or use another --model"
        )
    args = replace(
        args, max_tokens=args.max_tokens or _GROWTH * size + _SPARE, stop=(f"\n{fence}\n",)
    )

    reply, diff, written = answer(args, prompt_ids), [], False
    try:
        if status := exit_status(reply):
            note("Nothing is written.")
            return status
        closed = args.stop[0] in tokenizer.decode(reply.tokens)
        text = file_in(reply.text + f"\n{fence}" * closed, document.text, fence)
        if reply.finish_reason != "stop" or text is None:
            remedy = "raise --max-tokens" if reply.finish_reason == "length" else "reword --prompt"
            raise InputError(
                f"the reply ended before the file did, so nothing is written; {remedy}, or use a "
                "larger model"
            )
        data = document.rewritten(text)
        diff = document.diff(data)
        if not args.json:
            _print_diff(diff, args.color)
        written = _apply(document, data, args.write)
        return 0
    finally:
        if args.json:
            reply.print_json(args, diff=b"".join(diff).decode(errors="replace"), written=written)


def fence_for(text: str, language: str) -> str:
    """Longer than any in the text, or than any that Markdown is likely to gain."""
    longest = max(map(len, re.findall("`{3,}", text)), default=3 if language == "markdown" else 2)
    return "`" * (longest + 1)


def file_in(reply: str, original: str, fence: str) -> str | None:
    """What comes before the fence that closes the reply, or None if it was cut short."""

    def fences(lines: Sequence[str]) -> list[int]:
        return [i for i, line in enumerate(lines) if line.lstrip().startswith("```")]

    lines, before = reply.rstrip().split("\n"), original.split("\n")
    found = fences(lines)
    # The file's own fences come in pairs, so an odd one is the closing one, of whatever length.
    if (len(found) - len(fences(before))) % 2 and found and not lines[found[-1]].strip("` "):
        return "\n".join(lines[: found[-1]])
    if lines[-1] == fence and len(fence) > 3:
        return "\n".join(lines[:-1])
    whole = lines[-1] == before[-1].rstrip() and lines.count(lines[-1]) >= before.count(before[-1])
    return "\n".join(lines[:-1] + before[-1:]) if whole else None


def _apply(document: Document, data: bytes, write: bool) -> bool:
    if data == document.data:
        note("The model changed nothing. Reword --prompt, or use a larger model.")
    elif 2 * len(b"".join(data.split())) < len(b"".join(document.data.split())):
        warning = f"most of {document.name} would vanish"
        if write:
            raise InputError(f"{warning}, so nothing is written; if that is right, use git apply")
        note(f"Take care: {warning}.")
    elif write:
        document.write(data)
        note(f"Wrote {document.name}.")
        return True
    else:
        note("Nothing is written; add --write to apply this.")
    return False


def _print_diff(diff: Sequence[bytes], color: bool) -> None:
    if color or sys.stdout.isatty():
        for line in b"".join(diff).decode(errors="replace").split("\n")[:-1]:
            shown, code = harmless(line.removesuffix("\r")), color and _COLORS.get(line[:1])
            print(f"\x1b[{code}m{shown}\x1b[0m" if code else shown)
    else:
        sys.stdout.buffer.writelines(diff)
    sys.stdout.flush()
