"""Parts, several files and the guards: a file ends up either unchanged or correctly edited."""

import json
import os
import random
import struct
import subprocess
import sys
from itertools import cycle
from pathlib import Path

import pytest

from fakes import Scripted
from prompt_lookup.cli import edit as edit_command

CODE = '''import os

LIMIT = 3


def first(x):
    return x + 1


class Box:
    @property
    def size(self):
        text = """
left edge"""
        return len(text)

    def long(self):
        a = 1
        b = 2
        c = 3
        d = 4
        e = 5
        return a


def last(x):
    return x - 1
'''
SIZE = '@property\ndef size(self):\n    text = """\nleft edge"""\n    return 2 * len(text)'


@pytest.fixture
def edit(tmp_path, monkeypatch, command, tokenizer):
    """Run --edit on each name, with a model that continues its turns with these replies."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.py").write_text(CODE)

    def run(replies, *flags, prompt="Change 1 to 2, 3 to 4, or 1200 to 0.", stdin=b""):
        coming = cycle(replies.values())

        class Replying(Scripted):
            def __call__(self, tokens, cache, *args, last_only=False):
                if last_only:
                    self.start, self.prompt = cache.offset + len(tokens), cache.tokens + tokens
                    self.ids = [*tokenizer.encode("\n" + next(coming))[3:], 2]
                return super().__call__(tokens, cache, *args, last_only=last_only)

        model = Replying(lambda seen: (model.ids + [2] * 40)[len(seen) - model.start], [2], 32768)
        model.prefill_step, model.args.max_position_embeddings, model.prompt = 10**6, 4000, []
        monkeypatch.setattr("prompt_lookup.runners.load.load", lambda *_: (model, tokenizer))
        edits = [x for name in replies for x in ("--edit", name)]
        result = command(
            "main",
            *edits,
            "--prompt",
            prompt,
            "--drafter",
            "lookup",
            "--retries",
            0,
            *flags,
            stdin=stdin,
        )
        result.text, result.prompt = (tmp_path / "a.py").read_text(), tokenizer.decode(model.prompt)
        return result

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.py::Box.size", "a.py:11-15", "a.py:11-16"])
@pytest.mark.parametrize("stripped", ["all lines", "the first line", "none"])
def test_a_part_keeps_its_indentation_and_all_around_it(edit, name, stripped):
    indented = "    " + SIZE.replace("\n", "\n    ").replace("    left", "left")
    reply = {"all lines": SIZE, "the first line": indented.lstrip(), "none": indented}[stripped]
    result = edit({name: reply + "\n```"}, "--write")
    assert result.text == CODE.replace("len(text)", "2 * len(text)")
    assert "class Box:" in result.prompt and "def last" not in result.prompt


@pytest.mark.slow
def test_a_part_of_a_long_file_costs_only_its_own_tokens(tmp_path, edit):
    text = "".join(f"def f{i}():\n    return {i}\n" for i in range(2500))
    (tmp_path / "a.py").write_text(text)
    result = edit({"a.py::f1200": "def f1200():\n    return 0\n```"}, "--write")
    assert result.text == text.replace("return 1200\n", "return 0\n") and len(result.prompt) < 300
    assert "a.py::FUNCTION" in edit({"a.py": ""}).err


@pytest.mark.parametrize(
    "names, cause",
    [
        (["a.py:0-2"], "from 1 to 27"),
        (["a.py:5-4"], "from 1 to 27"),
        (["a.py:20-28"], "from 1 to 27"),
        (["a.py::size"], "try a.py::Box.size"),
        (["b.js::g"], "defines no g"),
        (["a.py::Box", "./a.py:12-13"], "overlap"),
        (["absent.py", "a.py"], "absent.py"),
    ],
)
def test_a_part_that_is_not_there_is_refused(tmp_path, edit, names, cause):
    (tmp_path / "b.js").write_text("function f() {}\n")
    result = edit(dict.fromkeys(names, ""))
    assert result.code == 1 and cause in result.err and result.err.count("\n") == 1


def test_a_path_that_exists_as_typed_is_a_path(tmp_path, edit):
    (odd := tmp_path / "a.py:1-2").write_text("a = 1\n")
    assert edit({odd.name: "a = 2\n```"}, "--write").text == CODE and odd.read_text() == "a = 2\n"


def test_several_edits_make_one_diff_and_are_written_all_or_none(tmp_path, edit, monkeypatch):
    (other := tmp_path / "b.py").write_text("y = 1\n")
    replies = {
        "a.py::LIMIT": "LIMIT = 4\nMORE = 5\n```",
        "b.py": "y = 2\n```",
        "a.py:27": "return x\n```",
    }
    assert edit(replies | {"b.py": "y = (\n```"}, "--write").text == CODE

    def replace(source, target, real=os.replace):
        if target == other:
            raise OSError(5, "Input/output error")
        real(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace)
        assert edit(replies, "--write").text == CODE and len(os.listdir()) == 2
    subprocess.run(["git", "apply"], input=json.loads(edit(replies, "--json").out)["diff"].encode())
    expected = CODE.replace("LIMIT = 3", "LIMIT = 4\nMORE = 5").replace("x - 1", "x")
    assert ((tmp_path / "a.py").read_text(), other.read_text()) == (expected, "y = 2\n")


LAST, RUN = (
    "def last(x):\n    return x - 1",
    CODE[CODE.index("        b = ") : CODE.index("        return a")],
)
ONE_LINE = RUN.splitlines(keepends=True)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "old, new, prompt, loss",
    [
        (LAST, "", "Rename first.", "lines 26-27 would be removed"),
        (LAST, "", "Delete last.", "lines 26-27 would be removed"),
        (CODE[CODE.index("class") : CODE.index("def last")], "", "Drop Box.", "would be removed"),
        ("def last", "def final", "Use better names.", "line 26 would be changed"),
        ("def last", "def first", "Use better names.", "first would be defined twice"),
        ("LIMIT = 3", "", "Tidy up.", "line 3 would be removed"),
        ("return x - 1", '"""Subtract."""', "Document last.", "line 27 would be replaced by a"),
        (RUN, "", "Remove b, c, d and e.", "lines 19-22 would be removed"),
        (RUN, '        """Long."""\n', "Document long.", "lines 19-22 would be replaced by a"),
        (
            RUN,
            "        # ... as before\n",
            "Do not remove anything.",
            "lines 19-22 would be replaced by a",
        ),
        (ONE_LINE, "        # b = 2\n", "Comment that out.", "line 19 would be commented out"),
        ("        a = 1\n", "", "Tidy up.", "a would no longer be defined"),
        ("a = 1", "start = 1", "Rename a to start.", "a would no longer be defined"),
        ("def last", "def final", "把last改为end", "last would be renamed to final"),
        ("def last", "def end", "把last改为end", None),
        ("x - 1", "x -", "Change last.", "no longer be valid Python"),
    ],
)
def test_an_edit_that_loses_code_needs_permission(edit, old, new, prompt, loss):
    wanted = CODE.replace(old, new).strip() + "\n"
    result = edit({"a.py": wanted + "```"}, "--write", prompt=prompt)
    assert (result.code, result.text) == ((1, CODE) if loss else (0, wanted))
    if loss:
        assert loss in result.err
        allowed = edit({"a.py": wanted + "```"}, "--write", "--allow-deletions", prompt=prompt)
        assert allowed.text == (wanted if loss.endswith(("removed", "changed", "out")) else CODE)
        Path("a.py").write_text(CODE)
        assert edit({"a.py": wanted + "```"}, "--write", "--force", prompt=prompt).text == wanted


@pytest.mark.parametrize(
    "name, old, new, loss",
    [
        ("b.json", '{"a": 1,\n"b": 2}', '{"a": 1,\n"b": 2,}', "valid"),
        ("b.toml", "aaaa = 1\nb = 2", "aaaa = 3", "lines 1-2 would be changed"),
        ("b.toml", "a = 1", "a = yes", "valid"),
        (
            "b.js",
            "function a() { return 1234 }\nfunction b() {}",
            "function a() { return 5678 }",
            "lines 1-2 would be changed",
        ),
        ("b.txt", "bar \u2581 one", "bar \u2581 two", "cannot spell"),
    ],
)
def test_other_kinds_of_file_are_guarded_too(tmp_path, edit, name, old, new, loss):
    (tmp_path / name).write_text(old, "utf-8")
    assert loss in edit({name: new + "\n```"}, "--write").err
    assert (tmp_path / name).read_text("utf-8") == old


def test_a_copied_line_keeps_its_end_and_what_the_tokenizer_cannot_spell(tmp_path, edit):
    lines = ["0"] * 250 + ["\u2581\u2582"]
    old = "".join(line + ("\n" if i % 3 else "\r\n") for i, line in enumerate(lines)).encode()
    (tmp_path / "b.txt").write_bytes(old)
    edit({"b.txt": "\n".join(["value", *lines, "```"])}, "--write")
    assert (tmp_path / "b.txt").read_bytes() == b"value\n" + old


@pytest.mark.skipif(sys.platform != "linux", reason="Python reads attributes only on Linux")
def test_a_file_keeps_its_acl_and_attributes(edit):
    anyone = 2**32 - 1
    entries = (1, 6, anyone), (2, 6, 1234), (4, 0, anyone), (16, 6, anyone), (32, 0, anyone)
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    attributes = {"system.posix_acl_access": acl, "user.note": b"mine"}
    try:
        for name, value in attributes.items():
            os.setxattr("a.py", name, value)
    except OSError:
        pytest.skip("this file system has no ACLs or attributes")
    assert "LIMIT = 4" in edit({"a.py::LIMIT": "LIMIT = 4\n```"}, "--write").text
    assert {name: os.getxattr("a.py", name) for name in attributes} == attributes


def test_a_diff_for_a_file_outside_says_where_it_applies(tmp_path, edit):
    os.mkdir("inner")
    os.chdir("inner")
    result = edit({"../a.py::LIMIT": "LIMIT = 4\n```"})
    assert f"applies from {tmp_path}\n" in result.err
    subprocess.run(["git", "apply"], input=result.out.encode(), cwd=tmp_path, check=True)
    assert "LIMIT = 4" in (tmp_path / "a.py").read_text()


@pytest.mark.parametrize("typed, written", [(b"y\n", True), (b"\n", False), (b"", False)])
def test_on_a_terminal_the_user_is_asked(edit, monkeypatch, typed, written):
    monkeypatch.setattr(edit_command, "_is_at_a_terminal", lambda: True)
    result = edit({"a.py::LIMIT": "LIMIT = 4\n```"}, stdin=typed)
    assert "[y/N]" in result.err and (result.code, "LIMIT = 4" in result.text) == (0, written)


def misbehave(rng, lines):
    """Return a reply that is meant to contain these lines, in a randomly untidy form."""
    text, closing = "\n".join(lines), rng.choice(["```", "```", "````"])
    remarks = ["I changed it.", "```sh\nrun it\n```", f"```\n{rng.choice(lines)}\n```", lines[-1]]
    whole = "\n".join([text, closing, *rng.sample(remarks, rng.randrange(4))])
    return rng.choice(
        [
            whole,
            whole,
            whole,
            text[: rng.randrange(len(text))].rstrip("`\n") + "x",
            f"{text}\n\nI hope that helps.",
            f"<think>\nEasy.\n</think>\n{whole}",
            f"Here it is:\n```{rng.choice(['', 'text'])}\n{whole}",
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["b.py", "b.js", "b.md", "b.txt"])
def test_whatever_the_model_does_the_file_is_the_old_one_or_the_intended_one(tmp_path, edit, name):
    """Explore malformed replies from `misbehave`, including files that contain code fences."""
    rng, written, rounds = random.Random(name), 0, 40
    for _ in range(rounds):
        old = [f"v{i} = {i}" for i in range(rng.randrange(3, 9))]
        new, at = list(old), rng.randrange(len(old))
        new[at] += " + 1"
        if name in ("b.md", "b.txt"):  # a block of its own, or one that the model adds
            at, block = (
                rng.randrange(1, len(old)),
                [rng.choice(["```", "```sh"]), "code", "```"],
            )
            for lines in rng.choice([[], [old, new], [new]]):
                lines[at:at] = block
        (tmp_path / name).write_text(before := "\n".join(old) + "\n")
        result = edit({name: (reply := misbehave(rng, new))}, "--write")
        after = (tmp_path / name).read_text()
        assert after == before or (after == "\n".join(new) + "\n" and not result.code), (old, reply)
        written += after != before
    assert written > rounds / 6
