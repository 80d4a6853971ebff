"""The command line, as a user meets it."""

import gc
import json
import random
import re
import subprocess
import sys
import weakref
from itertools import count

import pytest

from fakes import Scripted, generate
from folders import ROOT
from prompt_lookup import Tokenizer, __version__, load
from prompt_lookup.decoder import Generation
from prompt_lookup.loading import hub

TEXT = "one two three four five six seven eight nine ten eleven twelve"
GREEN = re.compile("\x1b\\[32m(.*?)\x1b\\[0m", re.S)


@pytest.fixture
def recite(command, say):
    """Run main.py on a model that continues the raw prompt with a space and `reply`."""

    def run(prompt, reply, *flags):
        say(reply)
        result = command("main", "--raw", "--prompt", prompt, *flags)
        assert result.code == 0, result.err
        return json.loads(result.out) if "--json" in flags else result

    return run


def test_json_has_the_documented_keys_and_the_stream_has_the_same_text(command, ask, mistral):
    reply = ask("--prompt", "Hello")
    assert list(reply) == [
        *("prompt_ids", "text", "tokens", "passes", "drafted", "accepted"),
        *("prefill_seconds", "decode_seconds", "finish_reason"),
        *(
            "compare",
            "thought",
            "answer",
            "cached_tokens",
            "model",
            "drafter",
            "seed",
            "versions",
            "hardware",
        ),
    ]
    assert (reply["model"], reply["drafter"]) == (str(mistral), "auto")
    assert reply["prompt_ids"] == [1, 3, 23325, 4]
    assert (len(reply["tokens"]), reply["finish_reason"]) == (12, "length")
    streamed = command("main", "--model", mistral, "-m", 12, "--prompt", "Hello")
    assert streamed.out == reply["text"] + "\n"
    assert "cut at the limit" in streamed.err


@pytest.mark.slow
def test_the_prompt_is_put_together_from_files_stdin_and_system(tmp_path, ask, mistral):
    (tmp_path / "a").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n")
    (tmp_path / "b").write_bytes(b"three")
    files = "--file", tmp_path / "a", "--file", tmp_path / "b"
    reply = ask(*files, "--prompt", "-", "--system", "S", stdin="föur".encode())
    text = f"File: {tmp_path}/a\none\ntwo\n\nFile: {tmp_path}/b\nthree\n\nföur"
    assert reply["prompt_ids"] == Tokenizer(mistral).encode_chat([text], "S")
    piped = ask("--file", "-", "--prompt", "b", stdin=b"a\n")
    assert piped["prompt_ids"] == ask("--prompt", "a\n\nb")["prompt_ids"]
    assert ask("--raw", "--prompt", "Hello")["prompt_ids"] == [1, 23325]


@pytest.mark.slow
@pytest.mark.parametrize(
    "flag",
    ["--seed 2", "--temp 3", "--top-p 0.01", "--top-k 2", "--min-p 0.9", "--repetition-penalty .1"],
)
def test_each_sampling_flag_changes_the_reply_and_no_drafter_does(ask, flag):
    base = "--prompt", TEXT, "--temp", 1, "--seed", 1
    plain = ask(*base, *flag.split(), "--drafter", "none")["tokens"]
    assert plain != ask(*base)["tokens"]
    assert ask(*base, *flag.split(), "--n-draft=9")["tokens"] == plain


@pytest.mark.slow
def test_no_way_of_drafting_changes_a_sampled_reply(ask, mistral):
    base = "--prompt", TEXT, "--temp", 3, "--top-p", 0.9, "--repetition-penalty", 0.5, "--seed", 1
    plain = ask(*base, "--drafter", "none")["tokens"]
    for drafting in (["--drafter=ngram"], ["--pure-mlx"], ["--draft-model", mistral]):
        assert ask(*base, *drafting)["tokens"] == plain
    with_itself = ask(*base, "--drafter", "model", "--draft-model", mistral)
    assert (with_itself["tokens"], with_itself["passes"]) == (plain, 3)


@pytest.mark.slow
@pytest.mark.parametrize("drafter", ["lookup", "ngram", "auto"])
@pytest.mark.parametrize("flag", ["--n-draft 1", "--ngram-max 1", "--ngram-min 3"])
def test_each_drafting_flag_changes_the_counts(recite, drafter, flag):
    words = random.Random(0).choices("abcdefg", k=200)

    def counts(*flags):
        flags = "--json", "--drafter", drafter, "--n-draft", 3, *flags
        reply = recite(" ".join(words[:100]), " ".join(words[100:]), *flags)
        return reply["passes"], reply["drafted"], reply["accepted"]

    assert counts(*flag.split()) != counts()


def test_counts_are_exact_and_only_accepted_guesses_are_green(recite):
    arguments = TEXT, "one two three seven eight", "--drafter", "lookup", "--n-draft", 4
    reply = recite(*arguments, "--json")
    assert (reply["passes"], reply["drafted"], reply["accepted"]) == (2, 8, 3)
    assert reply["finish_reason"] == "stop"
    shown = recite(*arguments, "--color").out
    assert "".join(GREEN.findall(shown)) == " two three eight"
    assert GREEN.sub(r"\1", shown) == recite(*arguments).out == " one two three seven eight\n"


@pytest.mark.parametrize(
    "stop, limit, text, reason",
    [
        (" two", 20, " one", "stop"),  # at the start of an accepted draft
        ("six seven", 20, " one two three four five ", "stop"),  # across two passes
        ("three", 5, " one two ", "stop"),
        ("six", 5, " one two three four five", "length"),
    ],
)
def test_a_stop_string_cuts_a_draft_where_it_cuts_plain_decoding(recite, stop, limit, text, reason):
    flags = "--json", "--stop", "never", "--stop", stop, "-m", limit, "--n-draft", 4, "--drafter"
    drafted, plain = (recite(TEXT, TEXT, *flags, name) for name in ("lookup", "none"))
    assert (drafted["text"], drafted["finish_reason"]) == (text, reason)
    assert (drafted["text"], drafted["tokens"]) == (plain["text"], plain["tokens"])
    assert drafted["passes"] + drafted["accepted"] == plain["passes"]


@pytest.mark.parametrize("drafter", ["auto", "lookup", "ngram"])
def test_draft_from_saves_passes_and_the_model_never_sees_it(tmp_path, recite, drafter):
    (tmp_path / "old").write_text(TEXT)
    flags = "--json", "--drafter", drafter, "--n-draft", 5
    without = recite("Count", TEXT, *flags)
    with_it = recite("Count", TEXT, *flags, "--draft-from", tmp_path / "old")
    assert (with_it["prompt_ids"], with_it["text"]) == (without["prompt_ids"], f" {TEXT}")
    assert with_it["passes"] <= 3 < without["passes"]


def test_explain_shows_the_match_the_draft_and_the_verdict_on_stderr(recite):
    result = recite(TEXT, "one two three seven", "--explain", "--drafter=lookup", "--n-draft=3")
    assert result.out == " one two three seven\n"
    assert (
        "pass 1: a match of length 1, ending in ' one'\n"
        "  └ ✓' two'  ✓' three'  ' four'\n"
        "  accepted 2 of 3; the model corrects to ' seven'\n"
    ) in result.err
    tree = recite("a b c a d e", "a d", "--explain", "--n-draft=4", "--no-prior").err
    assert re.search(r"├ ✓?' [bd]' \d+%.*\n  [├└] ✓?' [bd]' \d+%", tree)


def test_explain_gives_auto_s_reasons_and_names_control_tokens(recite):
    shown = recite("a b c", "of the", "--explain", "--n-draft=2").err
    assert re.search("no match.*\n  why: .* common in the prior", shown)
    assert re.search("the model (adds|corrects to) </s>", shown)
    shown = recite("a b c", "a b", "--explain", "--n-draft=0").err
    assert re.search("a match of length 1.*\n  why no draft: ", shown)


def test_compare_reports_sameness_and_the_speed_up(recite):
    same = recite(TEXT, TEXT, "--compare").err
    assert "The tokens are the same" in same and re.search(r"Speed-up: \d", same)
    assert recite(TEXT, TEXT, "--compare", "--json")["compare"]["verdict"] == "same"


@pytest.mark.parametrize(
    "best, second, verdict",
    [
        (16.125, 16.0, "near-tie"),  # neighbours in bfloat16
        (18.0, 16.0, "bug"),
        (16.1251, 16.0001, "bug"),  # the same gap is a wide one in float32
        (16.0002, 16.0001, "near-tie"),
    ],
)
def test_compare_tells_a_near_tie_from_a_bug(
    command, monkeypatch, tokenizer, best, second, verdict
):
    def rule(seen):  # it flips in a pass of several rows
        return [0.0] * 32766 + ([second, best] if 1 < model.rows_fed[-1] < 5 else [best, second])

    model = Scripted(rule, vocab=32768)
    monkeypatch.setattr("prompt_lookup.runners.load.load", lambda *_: (model, tokenizer))
    flags = "--prompt", "a", "--system", "b", "--compare", "--n-draft", 2, "-m", 6, "--json"
    result = command("main", *flags)
    assert f"from token 2 on; the logit gap there is {best - second:.4f}" in result.err
    assert (json.loads(result.out)["compare"]["verdict"], result.code) == (
        verdict,
        verdict == "bug",
    )


def test_a_control_token_is_shown_stops_a_reply_and_returns_as_itself(command, say, tokenizer):
    three, four = (tokenizer.vocabulary[digit] for digit in "34")
    say([three, 5, four])
    first, second = map(
        json.loads, command("main", "--chat", "--json", stdin=b"a\nb").out.splitlines()
    )
    assert first["text"] == "3[TOOL_CALLS]4" and tokenizer.decode(first["tokens"]) == "34"
    assert second["prompt_ids"].count(5) == 1
    say([three, 5, four])
    assert command("main", "--prompt", "a", "--stop", "[TOOL_CALLS]").out == "3\n"


def test_quiet_leaves_only_the_reply_and_version_names_the_package(command, recite):
    result = recite(TEXT, TEXT, "--quiet", "-m", 2)
    assert result.out == " one two\n" and re.fullmatch("The reply was cut.*\n", result.err)
    assert command("main", "--version").out == f"mlx-prompt-lookup {__version__}\n"


def test_escape_codes_in_a_reply_are_data_in_a_pipe_and_spelt_out_for_a_terminal(recite):
    text = "a \x1b]0;title\x07\x9b2J\r b"
    assert recite(text, text).out == f" {text}\n"
    result = recite(text, text, "--color", "--explain")
    assert GREEN.sub(r"\1", result.out) == " a \\x1b]0;title\\x07\\x9b2J\\x0d b\n"
    assert not re.search("[\x1b\x07\x9b\r]", result.err)


def test_an_empty_file_does_not_pass_unnoticed(tmp_path, recite):
    (tmp_path / "export").touch()
    assert "export is empty" in recite("a", "b", "--file", tmp_path / "export").err


def test_a_long_prompt_reports_progress(command, mistral, monkeypatch):
    monkeypatch.setattr("prompt_lookup.cli.progress.monotonic", count(step=20).__next__)
    result = command("main", "--model", mistral, "-m", 1, "--prompt", "word " * 1100)
    assert "Reading the prompt: 1,024 of 1,10" in result.err
    assert re.search(r"tokens, about \d+ s left", result.err)


def test_the_default_model_is_the_local_folder_and_is_named(command, copy, monkeypatch):
    monkeypatch.chdir(copy.parent)
    for gpu, name in [(True, "Mistral-7B-Instruct-v0.3-4bit"), (False, "SmolLM2-360M-Instruct")]:
        monkeypatch.setattr(hub, "has_gpu", lambda gpu=gpu: gpu)
        assert hub.default_model().endswith(name)
    copy.rename("mlx_model")
    result = command("main", "--prompt", "Hi", "-m", 1)
    assert result.code == 0 and "Using ./mlx_model" in result.err


def test_help_does_not_import_mlx():
    for script in ("main.py", "convert.py", "bench.py"):
        command = [sys.executable, "-Ximporttime", ROOT / script, "--help"]
        result = subprocess.run(command, capture_output=True)
        assert b"usage:" in result.stdout and not re.search(b"mlx|numpy", result.stderr)


@pytest.mark.slow
@pytest.mark.parametrize("drafter", ["auto", "lookup", "ngram"])
def test_each_chat_reply_is_that_of_a_fresh_run_on_the_same_history(command, mistral, drafter):
    flags = "--model", mistral, "--chat", "--json", "--system", "S", "-m", 9, "--drafter", drafter
    result = command("main", *flags, stdin=b"one\r\n\ntwo\nthree")
    (model, tokenizer), turns = load(mistral), []
    for message, line in zip(["one", "two", "three"], result.out.splitlines(), strict=True):
        reply = json.loads(line)
        assert reply["prompt_ids"] == tokenizer.encode_chat([*turns, message], "S")
        assert reply["tokens"] == generate(model, reply["prompt_ids"], 9)
        turns += [message, reply["text"]]


@pytest.mark.slow
def test_a_chat_goes_on_past_its_context_with_its_system_prompt_and_files(
    command, mistral, tokenizer, tmp_path
):
    (path := tmp_path / "a.txt").write_text("FILE")
    flags = "--model", mistral, "--chat", "--json", "--context", 256, "-m", 6, "--drafter", "none"
    lines = "".join(f"turn {i}.\n" for i in range(60)).encode()
    done = command("main", *flags, "--system", "SYSTEM", "--file", path, stdin=lines)
    replies = [json.loads(line) for line in done.out.splitlines()]
    assert done.code == 0 and [len(reply["tokens"]) for reply in replies] == [6] * 60
    seen = [tokenizer.decode(reply["prompt_ids"]) for reply in replies]
    turns = [[*map(int, re.findall(r"turn (\d+)\.", text))] for text in seen]
    for i, (text, numbers) in enumerate(zip(seen, turns, strict=True)):
        assert text.count("SYSTEM") == text.count("FILE") == 1
        assert numbers == list(range(numbers[0], i + 1)) and len(numbers) >= min(i + 1, 6)
    n_drops = len({numbers[0] for numbers in turns}) - 1
    assert 3 <= n_drops == done.err.count("no longer sees") <= 9


def test_a_message_that_cannot_fit_is_refused_and_only_a_chat_speaks_of_chats(command, mistral):
    flags = "main", "--model", mistral, "--context", 64, "-m", 2
    done = command(*flags, "--chat", stdin=b"Hi\n" + b"a " * 99)
    assert done.code == 1 and done.err.endswith("shorten it\n") and "no longer" not in done.err
    assert "chat" not in command(*flags, "--prompt", "a " * 99).err


def test_several_files_have_names_unless_the_text_is_raw(ask, tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("one\n")
    files = "--file", "a.txt", "--file", "-", "--prompt", "Which?"
    named = tokenizer.encode_chat("File: a.txt\none\n\nFile: stdin\ntwo\n\nWhich?")
    assert ask(*files, stdin=b"two")["prompt_ids"] == named
    raw = ask(*files, "--raw", stdin=b"two")["prompt_ids"]
    assert raw == tokenizer.encode("one\n\ntwo\n\nWhich?")
    assert ask(*files[:2], *files[4:])["prompt_ids"] == tokenizer.encode_chat("one\n\nWhich?")


@pytest.mark.slow
@pytest.mark.parametrize("piped", ["", "text"])
def test_the_package_runs_as_a_module_and_only_a_pipe_with_text_gets_a_note(mistral, piped):
    command = [sys.executable, "-m", "prompt_lookup", "--model", mistral, "-p", "Hi", "-m", "1"]
    done = subprocess.run(command, cwd=ROOT, input=piped, text=True, capture_output=True)
    assert done.returncode == 0 and ("stdin" in done.stderr) == bool(piped)


def test_parsing_touches_nothing_and_its_result_cannot_change(tmp_path, monkeypatch):
    from prompt_lookup.cli import flags

    (path := tmp_path / "mine.py").write_text("raise SystemExit('it ran')")
    monkeypatch.setattr("sys.stdin", None)
    monkeypatch.setattr("socket.create_server", None)
    for arguments in (["--serve"], ["--prompt", "-", "--file", "absent"]):
        settings = flags.parse([*arguments, "--drafter", f"{path}:Mine"])
        assert hash(settings) == hash(settings)  # it holds no list
        with pytest.raises(AttributeError):
            settings.temp = 1.0


def test_a_reply_that_is_kept_does_not_keep_its_cache(command, say, monkeypatch):
    model, replies, caches = say("Hello there"), [], weakref.WeakSet()
    make_cache = model.make_cache
    model.make_cache = lambda: caches.add(cache := make_cache()) or cache
    monkeypatch.setattr("prompt_lookup.cli.session.print_results", lambda *x: replies.append(x[-1]))
    assert command("main", "--chat", stdin=b"Hi").code == 0
    gc.collect()
    assert [reply.text for reply in replies] == ["Hello there"] and not caches


def test_compare_builds_every_gpu_kernel_before_it_times_a_reply(monkeypatch):
    from fakes import tiny
    from prompt_lookup.measuring import costs

    rows, forward = set(), Generation.forward

    def noting(self, tokens, *rest):
        rows.add(len(tokens))
        return forward(self, tokens, *rest)

    monkeypatch.setattr(Generation, "forward", noting)
    monkeypatch.setattr(costs, "has_gpu", lambda: True)
    costs.warm_up(tiny(), [1, 2, 3])
    assert rows == {1, 2, 3, 4, 9, 17}
