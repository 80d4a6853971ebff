"""--edit changes what the model changed, keeps all else, and writes nothing that is in doubt."""

import json
import os
import subprocess

import pytest

from folders import ROOT
from prompt_lookup.editing import saving

OLD, NEW = "def f():\n    return 1\n\nx = 'é'", "def f():\n    return 2\n\nx = 'é'"


@pytest.fixture
def edit(tmp_path, monkeypatch, command, say, tokenizer):
    """Run --edit on a file with these bytes, with a model that continues its turn with `reply`."""
    monkeypatch.chdir(tmp_path)

    def run(data, reply, *flags, name="a.py", meanwhile=lambda: None):
        (path := tmp_path / name).write_bytes(data)
        model = say(tokenizer.encode(f"\n{reply}")[3:])
        rule, model.rule = model.rule, lambda seen: meanwhile() or rule(seen)
        result = command("main", "--edit", name, "--prompt", "Change 1 to 2.", *flags)
        result.data, result.prompt = path.read_bytes(), tokenizer.decode(model.prompt or [])
        return result

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.py", "my file.py", 'é "q".py'])
@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text + "\n",
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\r\n",
        lambda text: "\n\n" + text.replace("\n", "\r\n", 2) + "\n\n \n",
        lambda text: text.replace("\n", "\r"),
    ],
    ids=["LF", "no final newline", "Windows", "mixed", "CR"],
)
def test_the_diff_and_the_write_both_change_one_line_and_no_other_byte(edit, saved, name):
    old, new, reply = saved(OLD).encode(), saved(NEW).encode(), f"{NEW}\n```\nI changed it."
    assert edit(old, reply, "--write", name=name).data == new
    shown = edit(old, reply, name=name)
    assert (shown.code, shown.data) == (0, old) and shown.prompt.endswith("```python\n")
    subprocess.run(["git", "apply", "--whitespace=nowarn"], input=shown.out.encode(), check=True)
    with open(name, "rb") as file:
        assert file.read() == new


def test_a_line_is_added_to_a_file_with_no_final_newline(edit):
    assert (
        edit(b"a\r\nb", "  z\na\nb\nc\n```", "--write", name="a.txt").data == b"  z\r\na\r\nb\r\nc"
    )


def test_links_and_permissions_stay(tmp_path, edit):
    (tmp_path / "a.py").symlink_to(real := tmp_path / "real")
    real.touch(0o751)
    assert edit(OLD.encode(), f"{NEW}\n```", "--write").code == 0
    assert real.read_text() == NEW and real.stat().st_mode & 0o777 == 0o751
    assert (tmp_path / "a.py").is_symlink() and len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize("closing", ["\n````\nDone.", "\n````", "\n```", "\n```\nDone.", ""])
def test_a_file_may_have_fences_of_its_own(edit, closing):
    old = "Run:\n```sh\nold\n```\nOr:\n```\nthis\n```"
    result = edit(
        old.encode(),
        old.replace("old", "new") + closing,
        "--write",
        "--allow-deletions",
        name="a.md",
    )
    assert result.data.decode() == old.replace("old", "new")


@pytest.mark.parametrize(
    "reply, flags, cause",
    [
        (f"{NEW}\n```", ["-m", 8], "--max-tokens"),
        (NEW[:-4], [], "ended before"),
        ("x\n```", [], "would be changed"),
        (f"{NEW}\n```sh\nrun\n```\nmore\n```", [], "ended before"),
    ],
)
def test_a_doubtful_reply_writes_nothing(edit, reply, flags, cause):
    result = edit(OLD.encode(), reply, "--write", *flags)
    assert (result.code, result.data) == (1, OLD.encode()) and cause in result.err
    assert bool(result.out) == (cause == "would be changed")


def test_ctrl_c_a_change_meanwhile_or_a_full_disk_writes_nothing(tmp_path, edit, monkeypatch):
    def fail(error):
        raise error

    arguments = OLD.encode(), f"{NEW}\n```", "--write"
    stopped = edit(*arguments, meanwhile=lambda: fail(KeyboardInterrupt))
    assert (stopped.code, stopped.data) == (130, OLD.encode())
    changed = edit(*arguments, meanwhile=lambda: (tmp_path / "a.py").write_text("mine") and None)
    assert (changed.code, changed.data) == (1, b"mine") and "changed during the edit" in changed.err
    monkeypatch.setattr(saving, "sync", lambda _: fail(OSError(28, "No space left on device")))
    full = edit(*arguments)
    assert (full.code, full.data, os.listdir(tmp_path)) == (1, OLD.encode(), ["a.py"])


def test_the_diff_is_coloured_and_harmless_on_a_terminal_and_a_key_in_json(edit):
    shown = edit(b"a\nb\nc\n", "a\nb\n\x1b[2J\n```", "--color").out
    assert "\x1b[31m-c\x1b[0m\n\x1b[32m+\\x1b[2J\x1b[0m\n" in shown
    record = json.loads(edit(b"a\nb\nc\n", "a\nb\nd\n```", "--json", "--write", "--force").out)
    assert record["written"] and record["diff"].endswith("-c\n+d\n")


def test_the_changed_words_of_a_line_are_highlighted(edit):
    shown = edit(OLD.encode(), f"{NEW}\n```", "--color").out
    assert "-    return \x1b[7m1\x1b[27m" in shown and "+    return \x1b[7m2\x1b[27m" in shown


def test_smollm2_renames_a_method_in_one_line(tmp_path, command, smol):
    old = (ROOT / "examples" / "inventory.py").read_bytes().replace(b"\n", b"\r\n")
    (path := tmp_path / "inventory.py").write_bytes(old)
    flags = "--model", "HuggingFaceTB/SmolLM2-360M-Instruct", "--edit", path, "--write"
    command("main", *flags, "--prompt", "Rename the method running_low to low_stock.")
    assert path.read_bytes() == old.replace(b"running_low", b"low_stock")
