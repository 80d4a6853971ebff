"""Edit real files, and judge each result by program: python bench.py edits [--model M]

An edit is right if it makes the change and leaves all other code as it was. Comments and layout may
differ, and a new parameter may be put to use. Each case runs with one try, with a retry, and with a
check that says only that the result is wrong.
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
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import tomllib

import prompt_lookup as pl
from prompt_lookup.cli.command import Parser
from prompt_lookup.cli.stderr import note
from prompt_lookup.cli.tables import print_table
from prompt_lookup.editing import guards
from prompt_lookup.editing.document import Document
from prompt_lookup.editing.lines import TOKEN
from prompt_lookup.editing.parts import find_parts

_VERDICTS = ("right", "refused", "wrong and written")
_FILE = "THE_FILE"  # stands for the path of the copy that is edited
Case = list[str]  # see edit_cases.toml


def _source(case: Case) -> Path:
    return Path(sysconfig.get_path("stdlib" if case[0].endswith(".py") else "purelib"), case[0])


def _code(document: Document) -> object:
    """Return the code without comments, docstrings or layout."""
    if document.language != "python":
        return TOKEN.findall("\n".join(document.outline.code).replace("'", '"'))
    tree = ast.parse(document.data)
    for node in ast.walk(tree):
        if isinstance(
            node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
        ) and ast.get_docstring(node):
            node.body = node.body[1:]
    return ast.dump(tree)


def is_right(case: Case, data: bytes) -> bool:
    _, name, kind, *words, _ = case
    (part,) = find_parts([f"{_source(case)}::{name}"], lambda path: Path(path).read_bytes())
    old = part.document
    new = Document(str(_source(case)), data)
    text = "\n".join(part.lines)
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
        raise pl.InputError(f"{case[0]} has changed, so its case no longer fits; update the case")
    expected = old.rewritten([(part.span, wanted.split("\n"))], str)
    return _code(new) == _code(Document(old.name, expected))


def _edit(case: Case, loaded: Any, counts: Counter[str], more_flags: list[str]) -> tuple[str, str]:
    """Run one edit, and return the verdict and the command's output.

    `counts` tallies the replies that the guards judge.
    """
    from prompt_lookup.cli import edit, flags
    from prompt_lookup.cli.command import at_end
    from prompt_lookup.cli.settings import EditSettings

    may_delete = case[2] == "delete"

    def counting(old: Document, new: Document, *rest: Any, judge: Any = guards.findings) -> Any:
        found = judge(old, new, *rest)
        if is_right(case, new.data):
            counts["right replies"] += 1
            objections = found.faults + found.doubts + ([] if may_delete else found.losses)
            counts["right but refused"] += bool(objections)
        return found

    with (
        TemporaryDirectory() as folder,
        at_end,
        patch.object(guards, "findings", counting),
        patch("prompt_lookup.cli.session.load_model", lambda _: loaded),
        patch("prompt_lookup.editing.backups.user_state_path", lambda _: Path(folder)),
    ):
        path = Path(shutil.copy(_source(case), folder))
        given = ["--edit", f"{path}::{case[1]}", "--prompt", case[-1], "--write", "--seed", "0"]
        given += ["--allow-deletions"] * may_delete
        settings = flags.parse(given + [flag.replace(_FILE, str(path)) for flag in more_flags])
        assert isinstance(settings, EditSettings)
        shown = io.TextIOWrapper(io.BytesIO(), "utf-8")
        verdict = "refused"
        with redirect_stdout(shown), redirect_stderr(shown):
            try:
                if edit.run(settings):  # only a signal gives a status
                    raise KeyboardInterrupt
                verdict = "right" if is_right(case, path.read_bytes()) else "wrong and written"
            except pl.InputError as error:
                print(error)
    shown.seek(0)
    return verdict, shown.read()


def main(parser: Parser, arguments: list[str]) -> int:
    parser.add_argument("--model")
    parser.add_argument("--sets", nargs="+", choices=["first", "second", "third"])
    parser.add_argument("--show", action="store_true", help="print each run that is not right")
    parser.add_argument("--judge", nargs=2, metavar=("CASE", "FILE"), help="be the check")
    args = parser.parse_args(arguments)
    if args.judge:
        if is_right(json.loads(args.judge[0]), Path(args.judge[1]).read_bytes()):
            return 0
        print("The change is not the one that was asked for, or other code has changed too.")
        return 1

    cases = tomllib.loads(Path(__file__).with_name("edit_cases.toml").read_text("utf-8"))
    loaded = pl.load(args.model)
    rows = [["set", "way", *_VERDICTS, "right replies refused"]]
    for name in args.sets or cases:
        counts: dict[str, Counter[str]] = {}
        for case in cases[name]:
            judge = [sys.executable, sys.argv[0], "edits", "--judge", json.dumps(case), _FILE]
            ways = {
                "one try": ["--retries", "0"],
                "a retry": ["--retries", "1"],
                "a check, and two retries": ["--retries", "2", "--check", shlex.join(judge)],
            }
            first = ""
            for way, flags in ways.items():
                count = counts.setdefault(way, Counter())
                # Only a refused reply is retried, so the other cases would have the same verdict.
                verdict = first
                if first != "right" and (first != "wrong and written" or "--check" in flags):
                    verdict, shown = _edit(case, loaded, count, flags)
                    note(f"{case[-1]} With {way}: {verdict}")
                    if args.show and verdict != "right":
                        print(shown, flush=True)
                count[verdict] += 1
                first = first or verdict
        for way, count in counts.items():
            refused = f"{count['right but refused']} of {count['right replies']}"
            rows.append([name, way, *(str(count[verdict]) for verdict in _VERDICTS), refused])
    print_table(rows)
    return 0
