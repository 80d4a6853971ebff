"""Edit real files, and check each by program: python -m benchmarks.edits [--model M] [--whole]

An edit is right if it makes the change and leaves all other code as it was. A new parameter may
also be put to use or described. An edit loses code if the file has fewer statements afterwards.
"""

import ast
import io
import os
import re
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tomllib

import prompt_lookup as pl
from prompt_lookup.cli import edit, flags, inputs, setup
from prompt_lookup.cli.command import Parser, note, run_command
from prompt_lookup.cli.tables import print_table, spread

_LIBRARY = Path(os.__file__).parent
_VERDICTS = ("right", "refused", "unchanged", "wrong but written", "lost code")


def _find(tree: Any, path: str) -> Any:
    for name in path.split("."):
        named = (x for x in tree.body if name == getattr(x, "name", None) or _assigns(x, name))
        tree = next(named)
    return tree


def _assigns(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name


def _code(tree: ast.AST) -> str:
    """Without comments, layout or docstrings."""
    tree = ast.parse(ast.unparse(tree))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Module) and ast.get_docstring(
            node
        ):
            node.body[0] = ast.Pass()
            node.body = node.body[1:] or node.body
    return ast.unparse(tree)


def _statements(tree: ast.AST) -> Iterator[ast.stmt]:
    return (node for node in ast.walk(ast.parse(_code(tree))) if isinstance(node, ast.stmt))


def is_right(old: ast.Module, new: ast.Module, path: str, kind: str, *words: str) -> bool:
    renames_itself = kind == "rename" and words[0] == path
    was, now = _find(old, path), _find(new, words[1] if renames_itself else path)
    rest_before, rest_after = _code(old), _code(new)
    if kind == "rename":
        is_done = _code(now) == re.sub(rf"\b{words[0]}\b", words[1], _code(was))
        rest_before, rest_after = (
            re.sub(rf"\b{words[1]}\b", words[0], x) for x in (rest_before, rest_after)
        )
        return is_done and rest_before == rest_after
    if kind == "parameter":
        signature = re.sub(r": \w+ ?", "", ast.unparse(now.args)).replace("= ", "=")
        is_done = signature == f"{ast.unparse(was.args)}, {words[0]}={words[1]}"
        is_used = any(isinstance(x, ast.Name) and x.id == words[0] for x in ast.walk(now))
        was.args, was.body = now.args, now.body if is_used else was.body
    elif kind == "docstring":
        is_done = bool(ast.get_docstring(now))
    else:
        is_done, was.value = ast.unparse(now.value) == words[0], now.value
    return is_done and _code(old) == rest_after


def _verdict(before: str, after: str, check: list[str]) -> str:
    if before == after:
        return "unchanged"
    old, new = ast.parse(before), ast.parse(after)
    if len([*_statements(new)]) < len([*_statements(old)]):
        return "lost code"
    try:
        return "right" if is_right(old, new, *check) else "wrong but written"
    except StopIteration:  # the definition is not where it should be
        return "wrong but written"


def _measure() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--whole", action="store_true", help="edit whole files, and not parts")
    parser.add_argument("--cases", choices=["reported", "tuning"], default="reported")
    parser.add_argument("--show", action="store_true", help="print each diff that is not right")
    args = parser.parse_args()
    cases = tomllib.loads(Path(__file__).with_name("edit_cases.toml").read_text("utf-8"))
    model, tokenizer = pl.load(args.model)
    counts: Counter[str] = Counter()
    seconds = []
    for name, *check, instruction in cases[args.cases]:
        with TemporaryDirectory() as folder:
            path = Path(shutil.copy(_LIBRARY / name, folder))
            before, part = path.read_text("utf-8"), "" if args.whole else f"::{check[0]}"
            settings = flags.parse(["--edit", f"{path}{part}", "--prompt", instruction, "--write"])
            given, shown = inputs.gather(settings), io.TextIOWrapper(io.BytesIO(), "utf-8")
            drafting = setup.drafting(settings, given, model, tokenizer)
            engine = setup.engine(settings, model, tokenizer, drafting)
            began, cause = time.perf_counter(), ""
            try:
                with redirect_stdout(shown), redirect_stderr(io.StringIO()):
                    edit.run(settings, given, engine)
                verdict = _verdict(before, path.read_text("utf-8"), check)
            except pl.InputError as error:
                verdict, cause = "refused", str(error).replace(f"{folder}/", "")
            seconds.append(time.perf_counter() - began)
        counts[verdict] += 1
        note(f"{name}{part}: {verdict}, {seconds[-1]:.1f} s. {cause}")
        if args.show and verdict != "right":
            shown.seek(0)
            print(shown.read(), flush=True)
    row = [*(str(counts[verdict]) for verdict in _VERDICTS), spread(seconds, 1)]
    print_table([[*_VERDICTS, "seconds"], row])


if __name__ == "__main__":
    run_command(_measure)
