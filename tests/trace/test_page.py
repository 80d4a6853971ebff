"""The page of --trace, in real browsers. The scripted replies have Mistral's own tokenizer."""

import re
import shutil

import pytest
from playwright.sync_api import Error, sync_playwright

from fakes import Scripted
from traces import FIRST_PAGE, MARKUP, SHIPPED, data_in

BROWSERS = {"chromium": ["chromium", "google-chrome"], "firefox": ["firefox", "firefox-esr"]}
COUNT = "one two three four five six seven eight nine ten"


@pytest.fixture(scope="module")
def playwright():
    with sync_playwright() as started:
        yield started


@pytest.fixture(scope="module", params=[pytest.param(x, marks=pytest.mark.slow) for x in BROWSERS])
def tab(request, playwright):
    path = next(filter(None, map(shutil.which, BROWSERS[request.param])), None)
    if not path:
        pytest.skip(f"{request.param} is not installed")
    options = {"channel": "moz-firefox"} if request.param == "firefox" else {}
    with getattr(playwright, request.param).launch(executable_path=path, **options) as browser:
        try:
            page = browser.new_page()
        except Error as error:
            if "unknown command" not in str(error):
                raise
            pytest.skip("this Playwright is too new for this Firefox; try playwright==1.60")
        yield page


@pytest.fixture
def opened(tab):
    """Open a page from its file. It must raise no error, and ask for nothing else."""
    errors, requests = [], []
    listeners = {
        "pageerror": lambda x: errors.append(x),
        "request": lambda x: requests.append(x.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)

    def go(path, address="", width=1280):
        tab.set_viewport_size({"width": width, "height": 900})
        tab.goto("about:blank")
        tab.goto(path.as_uri() + address)
        return tab

    yield go
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not errors and all(re.fullmatch(r"file:.*\.html(#.*)?|data:,", url) for url in requests)


def place(page):
    return page.input_value("#number"), page.inner_text("[aria-current]").split()[1]


def said(page, selector="#sentence"):
    return re.sub("[\u2068\u2069]", "", page.inner_text(selector))


def at_every_step(page, look):
    """What a JavaScript expression gives at each step of each pass."""
    return page.evaluate(f"[...Array(LAST + 1).keys()].map((moment) => (show(moment), {look}))")


def test_buttons_keys_and_the_address_choose_a_pass_and_a_step(opened):
    page = opened(SHIPPED, "#pass=2&step=accept")
    last, press = str(len(data_in(SHIPPED)["passes"]) - 1), page.keyboard.press
    assert place(page) == ("2", "accept")
    for action, expected in [
        (lambda: page.click("#next"), ("2", "rewind")),
        (lambda: press("ArrowRight"), ("3", "draft")),
        (lambda: press("Shift+ArrowLeft"), ("2", "draft")),
        (lambda: page.click("text=2 verify"), ("2", "verify")),
        (page.reload, ("2", "verify")),
        (lambda: page.click(".bar >> nth=4"), ("4", "draft")),
        (lambda: press("Home"), ("0", "draft")),
        (lambda: [*map(press, ["g", "5", "Enter"])], ("5", "draft")),
        (lambda: press("End"), (last, "draft")),
        (lambda: [*map(press, ["Enter"] * 5)], (last, "rewind")),
    ]:
        action()
        assert place(page) == expected
        assert page.evaluate("location.hash") == "#pass={}&step={}".format(*expected)
    assert page.evaluate("document.activeElement.id") == "next" and "Home" in said(page, "#keys")
    page.click("#play")
    page.wait_for_function("() => location.hash.endsWith('verify')")


def test_each_step_of_each_pass_shows_that_pass(opened):
    page, trace = opened(SHIPPED), data_in(SHIPPED)
    names = ["#tree .chip", "#tree .accepted", "#step .mask", "#step .unused"]
    seen = iter(at_every_step(page, f"{names}.map((x) => document.querySelectorAll(x).length)"))
    for each in trace["passes"]:
        rows, kept = 1 + len(each["guesses"]), len(each["kept_rows"])
        right = len(each["tokens"]) - 1
        assert next(seen) == [rows, 0, 0, 0]
        assert next(seen) == [rows, 0, rows * (each is not trace["passes"][0]), 0]
        assert next(seen) == [rows, right, 0, 0]
        assert next(seen) == [rows, right, 0, rows - kept]
    assert not re.search("undefined|NaN", "".join(at_every_step(page, "document.body.innerText")))
    assert "Drafter: auto" in said(page, "header") and f"Of {trace['drafted']} g" in said(
        page, "header"
    )


SOURCES = """() => passes.flatMap((pass, number) => pass.guesses.map((_, i) => {
    show(number * STEPS.length);
    document.querySelector(`#tree [data-row="${i + 1}"]`).click();
    const box = byId("earlier").hidden ? byId("text") : byId("earlier");
    const lit = [...box.querySelectorAll(".copied")];
    const isIn = (rect, around) => rect.top >= around.top - 3 && rect.bottom <= around.bottom + 3;
    const end = [...byId("text").lastChild.getClientRects()].at(-1);
    const isInView = lit.length && isIn(lit[0].getClientRects()[0], box.getBoundingClientRect());
    const endIsInView = isIn(end, byId("text").getBoundingClientRect());
    return [lit.map((x) => x.textContent).join(""), Boolean(isInView), endIsInView];
}))"""


@pytest.mark.parametrize("far", [False, True])
def test_each_copied_guess_lights_its_source_in_view_of_the_text_s_end(opened, traced, far):
    path = traced(prompt=COUNT + "\n-" * 300, reply=COUNT)[0] if far else SHIPPED
    trace = data_in(path)
    origins = [origin for each in trace["passes"] for origin in each["origins"]]
    assert sum("place" in origin for origin in origins) > 5
    for origin, (lit, in_view, end_in_view) in zip(
        origins, opened(path).evaluate(SOURCES), strict=True
    ):
        assert end_in_view and in_view == ("place" in origin)
        assert lit.startswith(trace["text"][origin["place"]]) if in_view else not lit


@pytest.mark.parametrize("drafter, words", [("lookup", "a match of 3"), ("ngram", "most common")])
def test_the_draft_is_explained_by_the_drafter_s_own_rule(opened, traced, drafter, words):
    path, _ = traced("--drafter", drafter, "--n-draft", 2, prompt=COUNT, reply=COUNT)
    page = opened(path, "#pass=2")
    assert words in said(page) and f"The drafter, {drafter}," in said(page, "#step")
    n_words = {"lookup": 3, "ngram": 4}[drafter]
    lit = "".join(page.locator("#text .match").all_inner_texts())
    assert lit.split() == COUNT.split()[4 - n_words : 4] * 2


@pytest.mark.parametrize("width", [320, 1280])
def test_a_branch_leaves_the_guess_that_it_follows(opened, traced, tmp_path, width):
    (tmp_path / "fork.py").write_text(
        "from prompt_lookup import *\nclass Fork(Drafter):\n    def propose(self):\n"
        "        return Draft(list(range(900, 907)), [0, 1, 2, 3, 3, 5, 5])\n"
    )
    page = opened(traced("--drafter", f"{tmp_path}/fork.py:Fork", "-m", 9)[0], "#pass=1", width)
    box = [page.locator(f'#tree [data-row="{row}"]').bounding_box() for row in range(8)]
    for parent, child in [(3, 4), (3, 5), (5, 6), (5, 7)]:
        assert 0 < box[child]["x"] - box[parent]["x"] < 25 and box[child]["y"] > box[parent]["y"]


def test_tokens_that_are_parts_of_characters_are_shown_as_characters(opened, traced):
    text = "今天天气很好 🦩🪼 龘龘 מה שלומך היום"
    page = opened(traced("--n-draft", 4, "--drafter", "lookup", prompt=text, reply=text)[0])
    sentences = "".join(at_every_step(page, "byId('sentence').textContent"))
    everything = "".join(at_every_step(page, "document.querySelector('main').innerText"))
    assert "🦩" in sentences and "龘" in sentences and "a part of" in sentences
    assert "takes several tokens" in everything and not re.search(
        r"\\x|\ufffd", sentences + everything
    )
    assert set(at_every_step(page, "byId('tree').dir")) == {"ltr", "rtl"}


def test_a_line_of_hebrew_runs_from_the_right(opened, traced):
    page = opened(
        traced("--raw", prompt="a\nשלום עולם", reply="שלום עולם!")[0], "#pass=999&step=accept"
    )
    last, box = page.locator("#text span").last.bounding_box(), page.locator("#text").bounding_box()
    assert last["x"] > box["x"] + box["width"] / 2


@pytest.mark.parametrize(
    "flags, cause",
    [(["--stop", " four"], "completes the stop string “four”"), ([], "the end token")],
)
def test_a_guess_that_ends_the_reply_is_right(opened, traced, tmp_path, flags, cause):
    (tmp_path / "knows.py").write_text(
        "from prompt_lookup import *\nclass Knows(Drafter):\n    def propose(self):\n"
        "        return Draft([*self.tokens[2:-1], 2, 900])\n"
    )
    drafting = "--raw", "--drafter", f"{tmp_path}/knows.py:Knows"
    path, reply = traced(*drafting, *flags, prompt=COUNT, reply=COUNT)
    page = opened(path, "#pass=1&step=accept")
    assert page.locator("#tree .accepted").count() == reply["accepted"]
    assert page.text_content("#reply") == reply["text"]
    assert "which was guessed too" in said(page) and cause in said(page)
    assert "■ the end" in said(page, "#tree") and not page.locator(".rejected").count()


def test_sampling_and_plain_decoding_are_named(opened, command, mistral, tmp_path):
    flags = "--temp", 0.8, "--seed", 1, "--drafter", "none", "-m", 6, "--trace", tmp_path / "a.html"
    assert command("main", "--model", mistral, "--prompt", "Hi", *flags).code == 0
    page = opened(tmp_path / "a.html", "#pass=1&step=accept")
    assert "temperature 0.8 and with seed 1" in said(page, "header")
    assert "plain decoding" in said(page, "#summary") and "With guesses" not in said(page, "main")
    assert "the likeliest was" in "".join(at_every_step(page, "byId('step').innerText"))


def test_the_tick_is_on_the_highest_ratio(opened):
    look = """[...document.querySelectorAll("#step tr:has(.meter)")]
        .map((row) => [Number(row.lastChild.innerText), row.innerText.includes("✓")])"""
    tables = [table for table in at_every_step(opened(SHIPPED), look) if table]
    assert len(tables) > 3
    for table in tables:
        assert [ratio for ratio, is_ticked in table if is_ticked] == [max(table)[0]]


@pytest.mark.parametrize("width", [320, 390])
def test_nothing_is_cut_off_on_a_phone(opened, width):
    look = """[...document.querySelectorAll("html, nav, nav *, section, #tree, .scroll")]
        .filter((x) => x.scrollWidth > x.clientWidth + 1 && x.clientWidth
            || x.getBoundingClientRect().right > innerWidth).map((x) => x.id || x.className)"""
    assert not any(at_every_step(opened(SHIPPED, width=width), look))


CONTRAST = """Math.min(...[...document.querySelectorAll("body *:not(script, noscript)")]
    .filter((node) => [...node.childNodes].some((x) => x.nodeType === 3 && x.data.trim()))
    .map((node) => {
        const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((x) => x / 255)
            .map((x) => (x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4))
            .reduce((sum, x, i) => sum + x * [0.2126, 0.7152, 0.0722][i], 0.05);
        let behind = node;
        const isClear = (x) => getComputedStyle(x).backgroundColor === "rgba(0, 0, 0, 0)";
        while (isClear(behind)) behind = behind.parentNode;
        const own = getComputedStyle(node);
        const ratio = light(own.color) / light(getComputedStyle(behind).backgroundColor);
        return Math.max(ratio, 1 / ratio) * own.opacity;
    }))"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_a_contrast_of_4_5(opened, scheme):
    page = opened(SHIPPED)
    if scheme == "dark":
        dark = (
            "[...document.styleSheets[0].cssRules].find((x) => x.conditionText?.includes('dark'))"
        )
        page.evaluate(f"{dark}.media.mediaText = 'all'")
    for moment in (0, 8, 9, 10, 11):
        assert 4.5 <= page.evaluate(f"show({moment}), {CONTRAST}") < 21


@pytest.mark.parametrize("flags, words", [([], "counts passes"), (["--compare"], "measured")])
def test_markup_stays_text_and_the_replay_says_what_it_counts(opened, traced, flags, words):
    page = opened(traced(*flags)[0], "#pass=999")
    assert page.inner_text("#text").count(MARKUP) == 2 and not page.query_selector("img")
    assert page.title() == "Speculative decoding, pass by pass" and words in page.inner_text(
        "#race-note"
    )


def test_a_long_run_makes_a_small_page_whose_text_can_be_opened(
    opened, command, monkeypatch, tokenizer, tmp_path
):
    model = Scripted(lambda seen: 1000 + len(seen) * len(seen) % 997, vocab=32768)
    monkeypatch.setattr("prompt_lookup.runners.load.load", lambda *_: (model, tokenizer))
    flags = "--raw", "--prompt", "First " + "the " * 10_000, "-m", 400, "--no-prior", "--n-draft", 4
    assert command("main", *flags, "--trace", path := tmp_path / "long.html").code == 0
    page = opened(path, "#pass=200")
    assert path.stat().st_size < 10**6 and "First" not in page.inner_text("#text")
    page.click(".gap")
    assert "First" in page.inner_text("#text") and page.locator("#text span").count() < 800


def test_no_table_hides_rows_behind_a_scroll_bar(opened):
    look = (
        "[...document.querySelectorAll('.scroll')].some((x) => x.scrollHeight > x.clientHeight + 1)"
    )
    assert not any(at_every_step(opened(SHIPPED), look))


def test_the_headline_explains_the_first_guess(opened):
    page, trace = opened(SHIPPED), data_in(SHIPPED)
    for number, each in enumerate(trace["passes"]):
        if each["guesses"]:
            page.evaluate(f"show({4 * number})")
            assert ("The text ends in" in said(page)) == bool(each["origins"][0].get("matched"))
            assert "With the guesses before it" not in said(page)


def test_a_match_that_is_only_a_newline_is_visible(opened, traced):
    flags = "--raw", "--drafter", "lookup", "--n-draft", 1
    page = opened(traced(*flags, prompt="a\nb c", reply="d\ne f")[0], "#pass=2")
    assert [x.bounding_box()["width"] > 3 for x in page.locator("#text .match").all()] == [True] * 2


def test_a_split_character_is_quoted_once(opened, traced):
    text = "one 🦩 two 🪼 three"
    page = opened(traced("--n-draft", 2, "--drafter", "lookup", prompt=text, reply=text)[0])
    for sentence in at_every_step(page, "byId('sentence').textContent"):
        if "The text ends in" in sentence or "agrees with" in sentence:
            assert sentence.count("🦩") <= 1


@pytest.mark.parametrize("drafter", ["lookup", "ngram"])
def test_a_pass_without_guesses_says_why(opened, traced, drafter):
    page = opened(traced("--raw", "--drafter", drafter, prompt="a b", reply="c a d")[0], "#pass=1")
    assert "no earlier match" in said(page)
    page.click("#next-pass")
    assert ("fewer than 10 tokens after it" in said(page)) == (drafter == "lookup")


def test_an_invisible_token_has_a_name(opened):
    names = opened(SHIPPED).evaluate("[...'\\ufe0f\\u200d\\u3000', '❤\\ufe0f'].map(visible)")
    assert names == ["‹U+FE0F›", "‹U+200D›", "‹U+3000›", "❤\ufe0f"]


def test_the_buttons_and_the_tree_share_a_phone_screen(opened):
    page = opened(FIRST_PAGE, width=390)
    page.evaluate("scrollTo(0, byId('summary').getBoundingClientRect().bottom)")
    look = "[byId('next'), byId('tree')].map((x) => x.getBoundingClientRect())"
    for button, tree in at_every_step(page, f"{look}.map((x) => [x.top, x.bottom])"):
        assert 0 <= button[0] < tree[0] and tree[1] < 660
