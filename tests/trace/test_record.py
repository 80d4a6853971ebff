"""--trace: what it records is what the drafter and the decoder did."""

import re
import signal
import subprocess
import sys

import pytest

from folders import ROOT
from prompt_lookup.trace.page import page as page_of
from traces import FIRST_PAGE, SHIPPED, data_in


@pytest.mark.parametrize("drafter", ["auto", "lookup", "ngram", "none"])
def test_the_passes_are_those_of_the_run_and_a_copy_names_its_place(traced, drafter):
    path, reply = traced("--drafter", drafter)
    trace = data_in(path)
    assert [t for each in trace["passes"] for t in each["tokens"]] == [*reply["tokens"], 2]
    assert len(trace["passes"]) == 1 + reply["passes"]
    assert sum(len(each["guesses"]) for each in trace["passes"]) == reply["drafted"]
    length, copies = trace["prompt_length"], 0
    for each in trace["passes"]:
        assert [each["guesses"][row - 1] for row in each["kept_rows"][1:]] == each["tokens"][:-1]
        for guess, origin in zip(each["guesses"], each["origins"], strict=True):
            assert origin["kind"] != "not stated"
            if "place" in origin:
                assert origin["place"] < length and trace["ids"][origin["place"]] == guess
                copies += 1
        length += len(each["tokens"])
    assert (copies > 5) == (drafter != "none")


def test_guesses_from_a_source_and_a_grammar_say_so(traced, tmp_path):
    (source := tmp_path / "old.txt").write_text("blue black grey and so on and on and on and on")
    (schema := tmp_path / "schema.json").write_text('{"const": "a long and certain answer"}')
    for flags, name in [
        (["--draft-from", source], "source"),
        (["--json-schema", schema], "grammar"),
    ]:
        passes = data_in(traced("--n-draft", 6, "--temp", 1, *flags)[0])["passes"]
        assert any({"kind": name} in each["origins"] for each in passes)


def test_a_path_that_cannot_be_written_is_refused_before_the_model_loads(refused, tmp_path):
    (mine := tmp_path / "mine.txt").write_text("Hi")
    for path in (tmp_path, tmp_path / "absent" / "a.html", mine):
        flags = "--model", "./absent", "--file", mine, "--trace", path
        assert "give --trace another path" in refused("main", *flags)
    assert "does not use --trace" in refused("main", "--serve", "--trace", "a.html")


@pytest.mark.usefixtures("signals")
def test_ctrl_c_leaves_the_page_of_what_was_done(command, say, tmp_path):
    model = say("one two three four five six seven")
    rule = model.rule
    model.rule = lambda seen: (len(model.rows_fed) == 3 and signal.raise_signal(2)) or rule(seen)
    done = command("main", "--prompt", "Hi", "--drafter", "none", "--trace", tmp_path / "a.html")
    trace = data_in(tmp_path / "a.html")
    assert (done.code, trace["ending"], len(trace["passes"])) == (130, "interrupted", 3)


def test_the_pages_in_the_docs_use_the_current_web_files():
    for path in (FIRST_PAGE, SHIPPED):
        assert page_of(data_in(path)) == path.read_text("utf-8"), "run: make docs/trace.html"


def test_the_pages_in_the_docs_show_a_copy_a_correction_and_a_tree():
    assert data_in(FIRST_PAGE)["drafter"] == "lookup"
    passes = data_in(SHIPPED)["passes"]
    assert max(len(each["tokens"]) for each in passes) > 8
    assert any(1 < len(each["tokens"]) <= len(each["guesses"]) for each in passes)
    assert any(len(set(each["parents"])) < len(each["parents"]) for each in passes)


@pytest.mark.parametrize("script", [["main.py", "--prompt"], ["examples/minimal.py"]])
def test_without_the_requirements_one_line_says_how_to_install_them(script):
    done = subprocess.run([sys.executable, "-S", *script, "Hi"], cwd=ROOT, capture_output=True)
    assert done.returncode == 1 and done.stderr.count(b"\n") == 1 and b"pip install" in done.stderr


@pytest.mark.parametrize("drafter, longest", [("lookup", 3), ("ngram", 4)])
def test_the_match_is_the_one_that_explain_names(traced, drafter, longest):
    trace = data_in(traced("--drafter", drafter, "--explain")[0])
    named = [*map(int, re.findall(r"a match of length (\d+)", traced.stderr))]
    shown = [each["origins"][0]["matched"] for each in trace["passes"] if each["guesses"]]
    assert shown == named and max(shown) == longest


def test_ngram_shows_a_place_that_it_counted_for_its_commonest_follower(traced):
    prompt = "one two three. one two three. one two four"
    path, reply = traced("--drafter", "ngram", "--raw", prompt=prompt, reply="two three")
    (origin, *_), ids = data_in(path)["passes"][1]["origins"], reply["prompt_ids"]
    place = max(i for i, token in enumerate(ids) if token == reply["tokens"][1])
    assert origin == {"kind": "count", "place": place, "matched": 1, "length": 1, "times": 2}


@pytest.mark.parametrize(
    "draft, origin",
    [
        ("Draft(text[2:4])", {"kind": "not stated"}),
        ("Draft(text[2:4], origins=[1, 99999])", {"kind": "not stated"}),
        ("Draft(text[2:4], origins=['mine'])", {"kind": "mine"}),
        (
            "Draft(text[2:4], matched=9, origins=numpy.arange(2, 4))",
            {"kind": "copy", "place": 2, "matched": 1, "length": 2},
        ),
    ],
)
def test_a_drafter_s_own_word_is_shown_as_far_as_it_is_true(traced, tmp_path, draft, origin):
    (tmp_path / "mine.py").write_text(
        "import numpy\nfrom prompt_lookup import *\nclass Mine(Drafter):\n"
        f"    def propose(self):\n        text = self.tokens\n        return {draft}\n"
    )
    flags = "--raw", "--drafter", f"{tmp_path}/mine.py:Mine"
    path, _ = traced(*flags, prompt="one two three four", reply="one two")
    assert data_in(path)["passes"][1]["origins"][0] == origin
