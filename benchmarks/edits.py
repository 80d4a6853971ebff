"""Edit real files, and judge each result by program: python -m benchmarks.edits [--model M]

An edit is right if it makes the change and leaves all other code as it was. Comments and layout may
differ, and a new parameter may be put to use. Each case runs with no --check. One that does not
come out right runs again with a check, which says only that the result is wrong, and two retries.
"""

import ast
import io
import json
import re
import shlex
import shutil
import sys
import sysconfig
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import tomllib

import prompt_lookup as pl
from prompt_lookup.cli.command import Parser, note, run_command
from prompt_lookup.cli.tables import print_table
from prompt_lookup.editing import guards
from prompt_lookup.editing.document import Document
from prompt_lookup.editing.lines import tokens_of
from prompt_lookup.editing.parts import find_parts

_VERDICTS = ("right", "refused", "unchanged", "wrong and written")
Case = list[str]  # see edit_cases.toml


def _source(case: Case) -> Path:
    return Path(sysconfig.get_path("stdlib" if case[0].endswith(".py") else "purelib"), case[0])


def _code(document: Document) -> object:
    """Without comments, docstrings or layout."""
    if document.language != "python":
        return tokens_of("\n".join(document.outline.code).replace("'", '"'))
    tree = ast.parse(document.data)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
            node.body = node.body[1:]
    return ast.dump(tree)


def is_right(case: Case, data: bytes) -> bool:
    _, name, kind, *words, _ = case
    (part,) = find_parts([f"{_source(case)}::{name}"], lambda path: Path(path).read_bytes())
    old, new, text = part.document, Document(str(_source(case)), data), "\n".join(part.lines)
    if len(new.outline.errors) > len(old.outline.errors):
        return False
    if kind == "comment":
        n_comments = [sum(map(str.__ne__, x.lines, x.outline.code)) for x in (old, new)]
        return _code(new) == _code(old) and n_comments[1] > n_comments[0]
    if kind == "rename":
        wanted = re.sub(rf"(?<![\w.]){words[0]}\b", words[1], text)
    elif kind == "parameter":
        wanted = text.replace("):", f", {words[0]}={words[1]}):", 1)
        uses = [x for x in new.outline.names if x.text == words[0] and x.line >= part.span.start]
        is_there = f"{words[0]}={words[1]}):" in new.lines[part.span.start].replace(" ", "")
        if is_there and any(not x.is_declared and x.line <= part.span.stop for x in uses):
            return new.lines[: part.span.start] == old.lines[: part.span.start]
    else:
        wanted = text.replace(words[0], words[1])
    if wanted == text:
        raise pl.InputError(f"{case[0]} has changed, so its case no longer fits; mend the case")
    expected = old.rewritten([(part.span, wanted.split("\n"))], str)
    return _code(new) == _code(Document(old.name, expected))


def _edit(case: Case, loaded: Any, counts: Counter[str], checked: bool) -> tuple[str, str]:
    """The verdict, and what the command printed."""
    from prompt_lookup.cli import edit, flags, inputs

    def counting(old: Document, new: Document, *rest: Any, judge: Any = guards.findings) -> Any:
        found = judge(old, new, *rest)
        if not checked and is_right(case, new.data):
            counts["right replies"] += 1
            counts["right but refused"] += bool(found.faults or found.doubts)
        return found

    with TemporaryDirectory() as folder, patch.object(guards, "findings", counting):
        path = Path(shutil.copy(_source(case), folder))
        check = [sys.executable, "-m", "benchmarks.edits", "--judge", json.dumps(case), str(path)]
        given = ["--edit", f"{path}::{case[1]}", "--prompt", case[-1], "--write"]
        settings = flags.parse(given + ["--check", shlex.join(check), "--retries", "2"] * checked)
        read, shown = inputs.gather(settings), io.TextIOWrapper(io.BytesIO(), "utf-8")
        verdict = "refused"
        with suppress(pl.InputError), redirect_stdout(shown), redirect_stderr(shown):
            if edit.run(settings, read, *loaded):  # only a signal gives a status
                raise KeyboardInterrupt
            is_same = (data := path.read_bytes()) == _source(case).read_bytes()
            verdict = "unchanged" if is_same else _VERDICTS[0 if is_right(case, data) else -1]
    shown.seek(0)
    return verdict, shown.read()


def _measure() -> int:
    parser = Parser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--halves", nargs="+", choices=["first", "second"])
    parser.add_argument("--show", action="store_true", help="print each run that is not right")
    parser.add_argument("--judge", nargs=2, metavar=("CASE", "FILE"), help="be the check")
    args = parser.parse_args()
    if args.judge:
        if is_right(json.loads(args.judge[0]), Path(args.judge[1]).read_bytes()):
            return 0
        print("The change is not the one that was asked for, or other code has changed too.")
        return 1

    cases = tomllib.loads(Path(__file__).with_name("edit_cases.toml").read_text("utf-8"))
    loaded = pl.load(args.model)
    rows = [
        ["half", *_VERDICTS, "right replies refused", "with a check: right", "wrong and written"]
    ]
    for half in args.halves or cases:
        counts: Counter[str] = Counter()
        for case in cases[half]:
            verdict, shown = _edit(case, loaded, counts, checked=False)
            second, more = (
                (verdict, "") if verdict == "right" else _edit(case, loaded, counts, True)
            )
            counts.update([verdict, f"checked {second}"])
            note(f"{case[-1]} {verdict}; with a check, {second}")
            if args.show and verdict != "right":
                print(shown, more, sep="With a check:\n", flush=True)
        refused = f"{counts['right but refused']} of {counts['right replies']}"
        with_check = (str(counts[f"checked {_VERDICTS[i]}"]) for i in (0, -1))
        rows.append([half, *(str(counts[verdict]) for verdict in _VERDICTS), refused, *with_check])
    print_table(rows)
    return 0


if __name__ == "__main__":
    run_command(_measure)
