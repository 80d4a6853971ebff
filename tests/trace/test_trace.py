"""--trace: its data is the run's own, and its page works in a real browser."""

import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fakes import Scripted
from prompt_lookup.trace.page import page as page_of

ROOT = Path(__file__).parents[2]
SHIPPED = ROOT / "docs" / "trace.html"
CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
MARKUP = '</script><img src="x" onerror="document.title=1"> <!-- {{script}}'
PROMPT, REPLY = f"red green blue pink grey. {MARKUP}", f"red green blue black grey. {MARKUP}"


def data_in(path):
    found = re.search(
        r'<script type="application/json" id="trace">(.*?)</script>', path.read_text()
    )
    return json.loads(found[1])


@pytest.fixture
def traced(command, say, tmp_path):
    def run(*flags):
        say(REPLY)
        path = tmp_path / "trace.html"
        done = command("main", "--prompt", PROMPT, "--json", "--trace", path, *flags)
        assert done.code == 0 and "holds your prompt" in done.err
        return path, json.loads(done.out)

    return run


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
            if isinstance(origin, int) and origin < length:
                assert trace["ids"][origin] == guess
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
        assert any(name in each["origins"] for each in passes)


def test_a_path_that_cannot_be_written_is_refused_before_the_model_loads(refused, tmp_path):
    (mine := tmp_path / "mine.txt").write_text("Hi")
    for path in (tmp_path, tmp_path / "absent" / "a.html", mine):
        flags = "--model", "./absent", "--file", mine, "--trace", path
        assert "give --trace another path" in refused("main", *flags)
    assert "one reply" in refused("main", "--serve", "--trace", "a.html")


@pytest.mark.usefixtures("signals")
def test_ctrl_c_leaves_the_page_of_what_was_done(command, say, tmp_path):
    model = say("one two three four five six seven")
    rule = model.rule
    model.rule = lambda seen: (len(model.rows_fed) == 3 and signal.raise_signal(2)) or rule(seen)
    done = command("main", "--prompt", "Hi", "--drafter", "none", "--trace", tmp_path / "a.html")
    trace = data_in(tmp_path / "a.html")
    assert (done.code, trace["finish_reason"], len(trace["passes"])) == (130, "interrupted", 3)


def test_the_page_in_the_docs_is_today_s_and_shows_a_copy_a_correction_and_a_tree():
    trace = data_in(SHIPPED)
    assert page_of(trace) == SHIPPED.read_text("utf-8"), "run: make docs/trace.html"
    passes = trace["passes"]
    assert max(len(each["tokens"]) for each in passes) > 8
    assert any(1 < len(each["tokens"]) <= len(each["guesses"]) for each in passes)
    assert any(len(set(each["parents"])) < len(each["parents"]) for each in passes)


@pytest.mark.parametrize("script", [["main.py", "--prompt"], ["examples/minimal.py"]])
def test_without_the_requirements_one_line_says_how_to_install_them(script):
    done = subprocess.run([sys.executable, "-S", *script, "Hi"], cwd=ROOT, capture_output=True)
    assert done.returncode == 1 and done.stderr.count(b"\n") == 1 and b"pip install" in done.stderr


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("no Chromium is installed, so the page is not driven")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def opened(browser):
    """Open a page from its file. It must raise no error, and ask for nothing else."""
    page, errors, requests = browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))

    def go(path, address=""):
        page.goto(path.as_uri() + address)
        return page

    yield go
    page.close()
    assert not errors and all(re.fullmatch(r"file:.*\.html(#.*)?", url) for url in requests)


def place(page):
    return page.inner_text("#where").split()[1], page.inner_text("[aria-current]").split()[1]


@pytest.mark.slow
def test_buttons_keys_and_the_address_choose_a_pass_and_a_step(opened):
    page = opened(SHIPPED, "#pass=2&step=accept")
    assert place(page) == ("2", "accept")
    for action, expected in [
        (lambda: page.click("#next"), ("2", "rewind")),
        (lambda: page.keyboard.press("ArrowRight"), ("3", "draft")),
        (lambda: page.keyboard.press("Shift+ArrowLeft"), ("2", "draft")),
        (lambda: page.keyboard.press("ArrowLeft"), ("1", "rewind")),
        (lambda: page.click("#next-pass"), ("2", "rewind")),
        (lambda: page.click("text=2 verify"), ("2", "verify")),
        (page.reload, ("2", "verify")),
        (lambda: page.click("#reply span >> nth=0"), ("0", "draft")),
        (lambda: page.click(".bar >> nth=4"), ("4", "draft")),
    ]:
        action()
        assert place(page) == expected and page.url.endswith("#pass={}&step={}".format(*expected))
    page.click("#play")
    page.wait_for_url("**/*step=verify")


@pytest.mark.slow
def test_each_step_of_each_pass_shows_that_pass(opened):
    page, trace = opened(SHIPPED, "#pass=0"), data_in(SHIPPED)
    page.set_viewport_size({"width": 375, "height": 700})
    look = """() => Object.fromEntries(
        ["#tree .chip", "#tree .accepted", "#step .mask", "#step .rejected", ".match", ".copied"]
        .map((name) => [name, document.querySelectorAll("main " + name).length]))"""
    for each in trace["passes"][:6]:
        for step in ("draft", "verify", "accept", "rewind"):
            seen, rows, kept = page.evaluate(look), 1 + len(each["guesses"]), len(each["kept_rows"])
            assert seen["#tree .chip"] == rows
            assert seen["#tree .accepted"] == (kept - 1 if step in ("accept", "rewind") else 0)
            assert step != "verify" or rows == 1 or seen["#step .mask"] == rows
            assert step != "rewind" or seen["#step .rejected"] == rows - kept
            if each["origins"] and isinstance(each["origins"][0], int):
                assert seen[".match"] > 1 and seen[".copied"] > 1  # the legend has one of each
            assert not re.search("undefined|NaN", page.inner_text("body"))
            assert page.evaluate("document.documentElement.scrollWidth") <= 375
            page.keyboard.press("ArrowRight")


@pytest.mark.slow
@pytest.mark.parametrize("flags, said", [([], "counts passes"), (["--compare"], "measured")])
def test_markup_stays_text_and_the_replay_says_what_it_counts(opened, traced, flags, said):
    page = opened(traced(*flags)[0], "#pass=999")
    assert page.inner_text("#text").count(MARKUP) == 2 and not page.query_selector("img")
    assert page.title() == "A reply being guessed" and said in page.inner_text("#race-note")


@pytest.mark.slow
def test_a_long_run_makes_a_small_page_that_draws_only_a_part_of_its_text(
    opened, command, monkeypatch, tokenizer, tmp_path
):
    model = Scripted(lambda seen: 1000 + len(seen) * len(seen) % 997, vocab=32768)
    monkeypatch.setattr("prompt_lookup.runners.load.load", lambda *_: (model, tokenizer))
    flags = "--raw", "--prompt", "the " * 10_000, "-m", 1500, "--no-prior", "--n-draft", 4
    assert command("main", *flags, "--trace", path := tmp_path / "long.html").code == 0
    page = opened(path, "#pass=1000")
    assert path.stat().st_size < 10**7 and page.locator("#text span").count() < 800
