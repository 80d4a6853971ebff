"""Margins, names in every language, guards that read no English, --check and --retries."""

import hashlib
import json
import os
import random
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from select import select

import pytest

import prompt_lookup as pl
from dialects import DIALECTS, Actor, tokenizer_for
from folders import ROOT
from prompt_lookup.cli import edit as edit_command
from prompt_lookup.editing import backups as backup_store
from prompt_lookup.editing import guards, tree_sitter_outline
from prompt_lookup.editing.document import Document
from prompt_lookup.editing.ending import new_lines
from prompt_lookup.editing.parts import Part, find_parts

ANY_NUMBER = "Change a number: 1 to 2, 2 to 3, 3 to 4, 4 to 0, 5 to 8, 74 to 75 or 1234 to 1235."


@pytest.fixture
def edit(tmp_path, monkeypatch, command):
    """Run --edit --write on a file with this text. The model gives a reply for each try."""
    tokenizer = tokenizer_for(DIALECTS["smollm3"], tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))

    def run(part, text, replies, *flags, prompt=ANY_NUMBER, stdin=b""):
        path, replies = Path(part.partition(":")[0]), list(replies)
        if text is not None:
            path.write_text(text)

        class Trying(Actor):
            def __call__(self, *args, last_only=False):
                if last_only and replies:
                    self.line = replies.pop(0) + "```"
                return super().__call__(*args, last_only=last_only)

        model = Trying(tokenizer)
        monkeypatch.setattr(pl, "load", lambda *_: (model, tokenizer))
        given = "--edit", part, "-p", prompt, "--write", "--no-prior", "--n-draft", 15
        result = command("main", *given, *flags, stdin=stdin)
        result.text, result.prompt = path.read_text(), model.prompt
        return result

    return run


def random_block(draw, unit, depth, counter):
    lines = []
    for _ in range(draw.randint(1, 3)):
        n, here = next(counter), unit * depth
        kind = draw.choice(["plain", "plain", "block", "string", "edge", "comment", "blank"])
        lines.append(f"{here}v{n % 7} = {n % 5}")
        if kind == "block" and depth < 5:
            lines += [f"{here}if v{n}:", *random_block(draw, unit, depth + 1, counter)]
        elif kind in ("string", "edge"):
            inside = here if kind == "string" else ""
            lines += [f'{here}s = """a', f"{inside}b{n}", f'{here} c"""']
        elif kind in ("comment", "blank"):
            lines += [f"# note {n}" * (kind == "comment"), f"{here}w = {n}"]
    return lines


@pytest.mark.slow
def test_a_right_reply_gets_exactly_its_margin_back_or_is_refused():
    """Explore random nested code, indentation styles, line ranges and one-line changes."""
    draw, counter, outcomes = random.Random(0), iter(range(10**9)), []
    for _ in range(1500):
        unit = draw.choice(["    ", "  ", "\t"])
        lines = ["def f():", *random_block(draw, unit, 1, counter), f"{unit}return 0"]
        document = Document("a.py", "\n".join(lines).encode())
        plain = [i for i, line in enumerate(lines) if line.strip().startswith(("v", "w"))]
        start, end = sorted(draw.choices(plain, k=2))
        part = Part("a.py", document, range(start, end + 1), False)
        at = draw.choice([i - start for i in plain if i in part.span])
        change = draw.choice(
            [
                lambda line: [line + " + 1"],
                lambda line: [line, line.replace("=", "+=")],
                lambda line: [line.replace(line.strip(), "if x:"), unit + line],  # noqa: B023
                lambda line: [],
            ]
        )
        reply, wanted = (
            x[:at] + change(x[at]) + x[at + 1 :] for x in (part.margin.shown, part.lines)
        )
        if wanted and wanted[0] and wanted[-1]:
            got = new_lines("\n".join([*reply, "```"]), part, "```", False)
            assert got in (wanted, None), (part.lines, reply)
            outcomes.append(got is not None)
    assert sum(outcomes) > 0.95 * len(outcomes)


def test_a_recipe_keeps_its_tab_and_a_method_costs_no_more_passes(edit):
    make = "all:\n\tcc a.c\n\tstrip a\n"
    assert edit(
        "Makefile:2-3", make, ["cc b.c\nstrip a\n"], prompt="a.c to b.c"
    ).text == make.replace("a.c", "b.c")
    assert "needs a tab" in edit("Makefile", make, [make.replace("\t", "    ")]).err
    old = (
        "def f(a):\n" + "".join(f"    a = a.step({i * 37})\n" for i in range(9)) + "    return a\n"
    )
    passes = [
        json.loads(edit(part, text, [old.replace("74", "75")], "--json").out)["passes"]
        for part, text in (
            ("a.py::f", old),
            ("a.py::A.f", "class A:\n" + textwrap.indent(old, "    ")),
        )
    ]
    assert passes[1] <= 1.2 * passes[0]


# In each, the lines of the name begin with ">".
SOURCES = {
    "a.py::A.f": "def other(): ...\nclass A:\n>  @cache\n>  def f(n):\n>    return other()",
    "a.js::f": "function other() {}\n>export const f = (n) => {\n>  return other();\n>};",
    "a.js::A.f": "function other() {}\nclass A {\n>  async f(n) {\n>    other();\n>  }\n}",
    "a.ts::f": "function other() {}\n>function f(n: string): void;\n"
    ">function f(n: any) {\n>  other();\n>}",
    "a.go::T.f": "package a\nfunc other() {}\n>func (t *T) f(n int) {\n>\tother()\n>}",
    "a.rs::T::f": "fn other() {}\nimpl<K> T<K> {\n"
    ">  #[inline]\n>  fn f(n: u8) {\n>    other();\n>  }\n}",
    "a.c::f": "int *f(int);\nint other() {}\n>static int *\n>f(int n) {\n>  other();\n>}",
    "a.cpp::T::f": "int other() {}\n>template <class K>\n"
    ">int T::f(K n) { other(); }\nint g;\n>int T::f() {}",
    "A.java::f": "class A {\n  void other() {}\n>  @Deprecated\n"
    ">  void f(int n) { other(); }\n>  void f() {}\n}",
    "a.swift::S.f": "func other() {}\nextension S {\n>  func f(n: Int) {\n>    other()\n>  }\n}",
}


@pytest.mark.parametrize("name", SOURCES)
def test_every_language_has_its_names_and_its_guards(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    marked = SOURCES[name].split("\n")
    text = "".join(line.removeprefix(">") + "\n" for line in marked)
    Path(name.partition(":")[0]).write_text(text)
    parts = find_parts([name], lambda path: Path(path).read_bytes())
    assert [i for part in parts for i in part.span] == [
        i for i, x in enumerate(marked) if x[0] == ">"
    ]

    def verdict(new, instruction="?"):
        old = parts[0].document
        found = guards.findings(old, Document(old.name, new.encode()), instruction)
        return " ".join(found.faults + found.doubts + found.losses)

    assert not verdict(text.replace("other", "another"), "other -> another")
    assert "no longer be valid" in verdict("other((".join(text.rsplit("other()", 1)))
    assert "still used in" in verdict(text.replace("other", "another", 1), "other -> another")
    assert "does not name" in verdict(text.replace("other", "others"), "other -> another")


def test_without_the_extra_all_but_names_still_works_and_says_so(edit, monkeypatch):
    monkeypatch.setattr(tree_sitter_outline, "find_spec", lambda name: None)
    old = "function f() {\n  return 1234;\n}\nfunction g() {}\n"
    ran = edit("a.js", old, [new := old.replace("4", "5")])
    assert ran.text == new and 'Without the extra "edit"' in ran.err
    assert edit("a.js", old, [new.replace("function g() {}\n", "")]).text == old
    assert 'needs the extra "edit"' in edit("a.js::f", old, []).err


NOISY = "def total(xs):\n    print(1)\n    print(2)\n"
NOISY += "    kept = [x for x in xs if x]\n    return sum(kept)\n"
QUIET = NOISY.replace("    print(1)\n    print(2)\n", "")


@pytest.mark.slow
@pytest.mark.parametrize("prompt", ["Do not remove anything.", "Quita lo que sobra.", "dropdown"])
def test_no_word_of_the_instruction_sways_a_verdict(edit, prompt):
    assert edit("a.py", NOISY, [QUIET], prompt=prompt).text == NOISY
    ran = edit("a.py", NOISY, [QUIET], "--allow-deletions", prompt=prompt)
    assert ran.text == QUIET and "lines 2-3 would be removed" in ran.err
    for lazy in (
        "def total(xs):\n    ...\n",
        QUIET.replace("    kept", "    # as before\n    kept"),
    ):
        assert edit("a.py", NOISY, [lazy], "--allow-deletions", prompt=prompt).text == NOISY
    for reply in ("", "I am sorry, I cannot help with that.\n"):
        assert edit("a.yaml:2-3", old := "a:\n  b: 1\n  c: 2\n", [reply], prompt=prompt).text == old


@pytest.mark.parametrize("typed", [b"y\n", b"n\n"])
def test_a_doubtful_loss_is_put_to_whoever_is_at_the_terminal(edit, monkeypatch, typed):
    new = QUIET.replace("sum(kept)", "sum(kept) + 1")
    assert edit("a.py", NOISY, [new]).text == NOISY
    monkeypatch.setattr(edit_command, "_is_at_a_terminal", lambda: True)
    ran = edit("a.py", NOISY, [new], stdin=typed)
    assert (
        "lines 2-3" in ran.err and (ran.code, ran.text) == ((0, new), (1, NOISY))[typed == b"n\n"]
    )


def test_the_model_is_told_why_and_tries_again_from_its_prefix(edit):
    replies = ["x = 1\n", "x = (\n", "x = 3\n", "x = 2\n"]
    check = "--check", "grep -q 2 a.py || { echo WANTED TWO; exit 3; }", "--json"
    ran = edit("a.py", "x = 1\n", replies, *check, "--retries", 3)
    record = json.loads(ran.out)
    assert (ran.code, ran.text, record["tries"], record["written"]) == (0, "x = 2\n", 4, True)
    assert all(x in ran.prompt for x in ("changed nothing", "no longer be valid", "WANTED TWO"))
    assert record["cached_tokens"] > 0.7 * len(record["prompt_ids"])
    ran = edit("a.py", "x = 1\n", replies[2:3], *check)
    assert (ran.code, ran.text, json.loads(ran.out)["tries"]) == (1, "x = 1\n", 2)
    assert "status 3" in ran.err and "WANTED TWO" in ran.err


@pytest.mark.parametrize(
    "check, status",
    [("rm *.py; false", 1), ("sleep 30", 1), ("kill -INT $PPID; sleep 30", 130)],
    ids=["fails", "hangs", "Ctrl-C"],
)
def test_however_a_check_fails_the_file_is_as_it_was(edit, signals, check, status):
    name, given = "$(touch owned).py", ["--check-timeout", 1, "--retries", 0, "--force"]
    ran = edit(name, "x = 1\n", ["x = '$(touch owned)'\n"], "--check", check, *given)
    assert (ran.code, ran.text) == (status, "x = 1\n") and "Running the check" in ran.err
    assert sorted(os.listdir()) == [name, "model", "state"] and not backups()


def backups():
    return sorted(x.read_text() for x in Path().glob("state/*/edits/*/0.py"))


@pytest.mark.parametrize("edited_since", [False, True])
def test_a_live_run_keeps_others_away_and_a_killed_one_s_edit_and_check_end(edit, edited_since):
    Path("a.py").write_text("x = 1\n")
    os.mkfifo("alive")
    script = f"""
        import sys
        sys.path.insert(0, {str(ROOT)!r})
        from prompt_lookup.editing import backups, checking, document
        old = document.Document("a.py", b"x = 1\\n")
        with backups.locked([old.path]):
            backups.write({{old: b"x = 9\\n"}})
            checking.run_check("sleep 600 > alive", 600, lambda: None)
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    with subprocess.Popen(command) as child, open("alive") as check:
        ran = edit("a.py", None, ["x = 8\n"])
        assert ran.text == "x = 9\n" and "another run is editing" in ran.err
        assert "killed" not in edit("b.py", "y = 1\n", ["y = 1\n"]).err
        child.send_signal(signal.SIGKILL)
        assert select([check], [], [], 60)[0] and not check.read()
    now = "x = 5\n" if edited_since else "x = 1\n"
    ran = edit("a.py", now if edited_since else None, [now])
    assert ran.text == now and "A killed run" in ran.err
    assert backups() == ["x = 1\n"] * edited_since


def test_what_version_1_left_stays_while_its_folder_is_away_and_is_then_put_back(edit):
    (folder := Path("state/mlx-prompt-lookup/edits/tmpab12")).mkdir(parents=True)
    new = hashlib.sha256(b"x = 9\n").hexdigest()
    entry = {"path": str(Path("shop/a.py").resolve()), "old": "0.py", "new": new}
    for name, text in {"journal": json.dumps([entry]), "0.py": "x = 1\n", "lock": ""}.items():
        (folder / name).write_text(text)
        os.utime(folder / name, (0, 0))
    assert str(folder / "0.py") in edit("b.py", "y = 1\n", ["y = 2\n"]).err
    os.mkdir("shop")
    ran = edit("shop/a.py", "x = 9\n", ["x = 1\n"])
    assert ran.text == "x = 1\n" and "is back" in ran.err and not folder.exists()


@pytest.mark.parametrize("ending", ["exit 1", "kill -INT $PPID; sleep 30"])
def test_a_failed_check_never_overwrites_what_was_saved_while_it_ran(edit, signals, ending):
    Path("b.py").write_text("x = 1\n")
    flags = "--edit", "b.py", "--check", f"echo mine = 3 >> a.py; {ending}", "--retries", 3
    ran = edit("a.py", "x = 1\n", ["x = 2\n"], *flags)
    assert (ran.code, ran.text, Path("b.py").read_text()) == (1, "x = 2\nmine = 3\n", "x = 1\n")
    assert Path(re.search(r"old text is in (\S+);", ran.err)[1]).read_text() == "x = 1\n"
    assert "no file was changed" not in ran.err and "Trying again" not in ran.err


SYNC = "fcntl.fcntl" if sys.platform == "darwin" else "os.fsync"


@pytest.mark.parametrize("moment", [SYNC, "os.replace", "subprocess.Popen", "os.killpg"])
def test_signals_at_any_instant_end_the_check_and_take_the_edit_back(
    edit, signals, monkeypatch, moment
):
    module, _, name = moment.partition(".")
    usual = getattr(sys.modules[module], name)

    def interrupted(*args, **named):
        result = usual(*args, **named)
        if Path("state/mlx-prompt-lookup/edits").exists():
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
        return result

    monkeypatch.setattr(moment, interrupted)
    check = "false" if name == "killpg" else "sleep 20; touch survived"
    ran = edit("a.py", "x = 1\n", ["x = 2\n"], "--check", check, "--retries", 1)
    assert (ran.code, ran.text, backups()) == (130, "x = 1\n", []) and not Path("survived").exists()


def test_undo_takes_back_one_edit_after_another_but_never_a_later_change(edit, command, refused):
    edit("a.py", "x = 1\n", ["x = 2\n"])
    edit("a.py", None, ["x = 3\n"], "--check", "true")
    edit("b.py", "y = 1\n", ["y = 2\n"])
    kept = Path("state/mlx-prompt-lookup/edits").rglob("*")
    assert not any(path.stat().st_mode & 0o077 for path in kept)
    Path("b.py").write_text("mine\n")
    assert "has changed since" in refused("main", "--undo") and Path("b.py").read_text() == "mine\n"
    assert command("main", "--undo", "a.py").code == 0 and Path("a.py").read_text() == "x = 2\n"
    Path("b.py").write_text("y = 2\n")
    assert [command("main", "--undo").code for _ in range(2)] == [0, 0]
    assert [Path(name).read_text() for name in ("a.py", "b.py")] == ["x = 1\n", "y = 1\n"]
    assert "no edit to undo" in refused("main", "--undo") and not backups()


def test_old_text_goes_only_when_it_is_too_old_or_too_much(edit, monkeypatch):
    for n in (1, 2):
        edit("a.py", f"x = {n}\n", ["x = 0\n"])
    os.utime(min(Path().glob("state/*/edits/*/written"), key=os.path.getmtime), (0, 0))
    edit("a.py", "x = 3\n", ["x = 0\n"])
    assert backups() == ["x = 2\n", "x = 3\n"]
    monkeypatch.setattr("prompt_lookup.editing.backups._MOST_BYTES", 1)
    edit("a.py", "x = 4\n", ["x = 0\n"])
    assert backups() == ["x = 4\n"]


def test_with_nowhere_to_keep_the_old_text_nothing_is_written(edit):
    Path("state").write_text("a file, where a folder should be")
    ran = edit("a.py", "x = 1\n", ["x = 2\n"])
    assert (ran.code, ran.text) == (1, "x = 1\n") and "cannot keep the old text" in ran.err


def test_an_edit_that_changes_nothing_fails_and_names_the_file_left_out(edit):
    ran = edit("a.py", "x = 1\n", ["x = 1\n"], "--quiet")
    assert ran.code == 1 and "changed nothing" in ran.err
    Path("b.py").write_text("y = 1\n")
    for flags, code, text in [((), 1, "x = 1\n"), (["--force"], 0, "x = 2\n")]:
        ran = edit("a.py", "x = 1\n", ["x = 2\n", "y = 1\n"], "--edit", "b.py", "--quiet", *flags)
        assert (ran.code, ran.text) == (code, text) and "b.py, nothing would change" in ran.err


def test_a_retry_samples_with_a_new_seed(edit):
    ran = edit("a.py", "x = 1\n", ["x = (\n"], "--retries", 2, "--seed", 5)
    assert re.findall(r"seed (\d+)", ran.err) == ["6", "7"]


@pytest.mark.slow
def test_a_file_far_past_the_context_is_refused_before_it_is_parsed(edit, monkeypatch):
    monkeypatch.setattr("prompt_lookup.editing.document.outline", None)
    text = "".join(f"function f{i}() {{ return {i} }}\n" for i in range(30_000))
    assert "cannot hold" in edit("a.js", text, []).err


@pytest.mark.parametrize(
    "new, prompt, cause",
    [
        ("def f(n):\n    return n - 2\n", "i -> n", "more than the rename"),
        ("def f(n):\n    return n - 2\n", "i -> n; 1 -> 2", None),
        ("def f(n: int) -> int:\n    return n - 1\n", "i -> n: int", None),
        ("def f(i, exact=False):\n    return i - 1\n", "加上exact=True", "exact would not be True"),
        ("def f(i, exact: bool = True):\n    return i - 1\n", "加上exact=True", None),
    ],
)
def test_what_the_instruction_spells_out_must_come_out_so(edit, new, prompt, cause):
    ran = edit("a.py", old := "def f(i):\n    return i - 1\n", [new], prompt=prompt)
    assert ran.text == (old if cause else new) and (cause or "Wrote") in ran.err


@pytest.mark.parametrize("check", ["pytets", "./a.py", "if true"])
def test_a_check_that_cannot_run_is_the_user_s_mistake_and_gets_no_retry(edit, check):
    ran = edit("a.py", "x = 1\n", ["x = 2\n"], "--check", check)
    assert (ran.code, ran.text) == (1, "x = 1\n")
    assert "--check" in ran.err and "Trying again" not in ran.err


def test_a_failed_check_shows_its_output_even_if_quiet_and_if_the_retry_passes(edit):
    check = "--check", "grep -q 3 a.py || { echo WANTED; exit 1; }"
    ran = edit("a.py", "x = 1\n", ["x = 2\n", "x = 3\n"], *check, "--quiet")
    assert ran.code == 0 and "WANTED" in ran.err


def test_undo_takes_a_part_s_name_and_works_after_a_check_that_reformats(edit, command):
    edit("a.py::x", "x = 1\n", ["x = 2\n"], "--check", "echo >> a.py")
    assert command("main", "--undo", "a.py::x").code == 0 and Path("a.py").read_text() == "x = 1\n"


def test_undo_without_a_path_stays_inside_the_current_folder(edit, refused, monkeypatch, tmp_path):
    Path("inner").mkdir()
    Path("inner/b.py").write_text("x = 1\n")
    edit("a.py", "x = 1\n", ["x = 2\n"])
    monkeypatch.chdir("inner")
    assert "no edit to undo in this folder" in refused("main", "--undo")
    edit("../a.py", "x = 1\n", ["x = 2\n"], "--edit", "b.py")
    assert "outside this folder" in refused("main", "--undo")
    assert (tmp_path / "a.py").read_text() == Path("b.py").read_text() == "x = 2\n"


@pytest.mark.parametrize("may_write, changed", [(False, False), (False, True), (True, True)])
def test_an_interrupted_edit_is_never_half_reverted_or_reverted_by_a_preview(
    tmp_path, may_write, changed
):
    paths = [tmp_path / "a.py", tmp_path / "b.py"]
    for path in paths:
        path.write_text("old")
    backup_store.write({Document(str(path), b"old"): b"new" for path in paths})
    paths[1].write_text("mine" if changed else "new")
    backup_store.recover(paths[:1], may_write)
    assert paths[0].read_text() == "new"


def test_what_a_kill_left_half_written_is_removed(edit):
    (orphan := Path("state/mlx-prompt-lookup/edits/tmpkilled")).mkdir(parents=True)
    (orphan / "0.py").write_text("private")
    (partial := Path(".a.py.x1y2.partial")).touch()
    edit("a.py", "x = 1\n", ["x = 2\n"])
    assert not orphan.exists() and not partial.exists()


def test_two_spellings_of_a_path_share_a_lock(tmp_path):
    with backup_store.locked([tmp_path / "Café.py"]), pytest.raises(pl.InputError, match="another"):
        backup_store.locked([tmp_path / "cafe\N{COMBINING ACUTE ACCENT}.PY"]).__enter__()


def test_undo_finds_a_file_by_another_spelling_of_its_name(edit, command):
    edit("a.py", "x = 1\n", ["x = 2\n"])
    if not Path("A.py").exists():
        os.link("a.py", "A.py")  # as on a disk that ignores letter case
    assert command("main", "--undo", "A.py").code == 0 and Path("a.py").read_text() == "x = 1\n"
