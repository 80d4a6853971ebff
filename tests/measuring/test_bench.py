"""The benchmark counts correctly. No test here depends on how long anything takes."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.random_mistral import NARROW
from benchmarks.run import Trial, summarise
from benchmarks.workload import read_workload
from folders import V1
from prompt_lookup import Tokenizer
from prompt_lookup.measuring.timing import Run


def test_replay_scores_a_reply_as_worked_out_by_hand(tmp_path, command):
    # After the 1, a draft of 2 3 4 yields 2 3 9; then 9 has no match, and one row yields 8.
    (tmp_path / "r").write_text(json.dumps({"prompt_ids": [1, 2, 3, 4], "tokens": [1, 2, 3, 9, 8]}))
    (tmp_path / "c").write_text(json.dumps({"other": {"1": 1}, "mine": {"1": 1, "7": 2}}))
    arguments = "bench", "replay", tmp_path / "r", "--drafter", "lookup", "--n-draft", 3
    curve = "--cost-curves", tmp_path / "c", "--curve", "mine"
    score = json.loads(command(*arguments, *curve, "--json").out)
    assert (score["tokens_per_pass"], score["modelled_speedup"]) == (4 / 2, 4 / (1.5 + 1))
    assert "| 1.600 " in command(*arguments, *curve).out


@pytest.mark.slow
@pytest.mark.parametrize("drafter", ["lookup", "ngram", "auto"])
@pytest.mark.parametrize("ending", [[], ["-m", 17], ["--stop", "five one"]], ids=str)
def test_replay_counts_what_the_decoder_did(
    tmp_path, command, say, mistral, monkeypatch, drafter, ending
):
    monkeypatch.setattr("prompt_lookup.drafters.auto.LIKELIEST", 0)  # a recording has no logits
    say("one two three and one two four five one two three, and so on and so on. The end")
    (tmp_path / "source").write_text("and so on and so forth")
    flags = "--drafter", drafter, "--n-draft", 4, "--draft-from", tmp_path / "source", "--json"
    (tmp_path / "r").write_text(command("main", "--prompt=one two three", *flags, *ending).out)
    reply = json.loads((tmp_path / "r").read_text())
    tokenizer = "--tokenizer", mistral / "tokenizer.model"
    score = json.loads(command("bench", "replay", tmp_path / "r", *flags, *tokenizer).out)
    assert (score["passes"], score["tokens"]) == (
        reply["passes"],
        reply["passes"] + reply["accepted"],
    )
    assert round(score["guesses_per_pass"] * score["passes"]) == reply["drafted"]
    assert reply["accepted"] > 0


def test_replay_gives_each_drafter_prompt_and_depth_a_row(tmp_path, command):
    replies = [([1, 2, 3, 4], [1, 2, 3, 9, 8]), ([7], [5, 6])]
    lines = [json.dumps({"prompt_ids": prompt, "tokens": tokens}) for prompt, tokens in replies]
    (tmp_path / "r").write_text("\n".join(lines))
    flags = "--drafters", "lookup", "none", "--n-draft", 3, "--per-prompt", "--by-depth"
    found = json.loads(command("bench", "replay", tmp_path / "r", *flags, "--json").out)
    lookup, plain = found["results"]
    assert [[row["passes"] for row in r["prompts"]] for r in (lookup, plain)] == [[2, 1], [4, 1]]
    assert [(d["offered"], d["kept"]) for d in lookup["by_depth"]] == [(1, 1), (1, 1), (1, 0)]
    assert found["hardware"]["cpu"] and found["versions"]["mlx"]
    assert command("bench", "replay", tmp_path / "r", *flags).out.count("\n\n") == 2


@pytest.mark.parametrize("bad", ["{", "[]", '{"prompt_ids": "12", "tokens": [1], "turns": "a"}'])
def test_a_bad_line_is_reported_by_its_own_number(tmp_path, refused, bad):
    good = json.dumps({"prompt_ids": [1], "tokens": [1, 2], "category": "a", "turns": ["b"]})
    (path := tmp_path / "r").write_text(f"{good}\n\n{bad}\n")
    for line in (refused("bench", "replay", path), refused("bench", "run", "--data", path)):
        assert re.findall(r"line \d", line) == ["line 3"]


def test_the_recordings_are_rebuilt_from_a_clone(tmp_path, command):
    def row(prompt, *replies):
        said = [{"gen_func": f, "response_text": r} for r in replies for f in ("other", "greedy")]
        return {"prompt": prompt, "response_mistral7b": said}

    (tmp_path / "data").mkdir()
    for name, rows in {
        "cnn_dm_outputs": [row("skip", " x"), row("A", " cat")],
        "hagrid_outputs": [row("skip", " x"), row("The ca", "t sat")],
        "mt_bench_output": [row(["a", "b"], " c", " d"), row(["Q", "R"], " one", " two")],
    }.items():
        (tmp_path / "data" / f"{name}.json").write_text(json.dumps(rows))
    records = map(
        json.loads, command("bench", "replies", tmp_path, "--half", "odd").out.splitlines()
    )
    decode = Tokenizer(V1).decode
    assert [(r["category"], decode(r["prompt_ids"]), decode(r["tokens"])) for r in records] == [
        ("summarize", "A", "cat"),
        ("qa", "The", "cat sat"),
        ("chat-1", "[INST] Q [/INST]", "one"),
        ("chat-2", "[INST] Q [/INST] one [INST] R [/INST]", "two"),
    ]


def test_files_that_are_not_what_they_should_be_are_refused(tmp_path, refused):
    (path := tmp_path / "r").write_text('{"text": "no ids"}')
    assert "prompt_ids" in refused("bench", "replay", path)
    assert "turns" in refused("bench", "run", "--data", path)
    path.write_text('{"prompt_ids": [32500], "tokens": [1, 2]}')
    assert "no curve x" in refused("bench", "replay", path, "--curve", "x")
    assert "lacks some ids" in refused("bench", "replay", path, "--tokenizer", V1)
    assert "--tokenizer" in refused("bench", "replay", path, "--draft-from", path)


def test_speedups_are_ratios_of_total_speed_and_changes_are_counted():
    def trial(category, plain_seconds, tokens):
        plain, drafted = Run([1, 2, 3], 1.0, plain_seconds, 2), Run(tokens, 2.0, 1.0, 1)
        return Trial(1, category, 10, {("ours", "plain"): plain, ("ours", "auto"): drafted})

    row = summarise([trial("a", 4.0, [1, 2, 3]), trial("b", 0.5, [1, 2, 9])], "ours", "auto")
    assert (row["speedup"], row["speedup_range"]) == (2.25, [0.5, 4.0])
    assert row["by_category"] == {"a": 4.0, "b": 0.5}
    assert (row["tokens_per_pass"], row["prompt_tokens_per_second"]) == (2, 5)
    assert row["changed_replies"] == 1


@pytest.mark.slow
def test_run_times_every_drafter_and_peer_on_a_spec_bench_file(
    tmp_path, command, mistral, monkeypatch
):
    # A process for each would import its library again. The next test has a real one.
    monkeypatch.setattr("benchmarks.run.ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    # PyTorch's MPS is reported to fail on the virtual GPU of a hosted Mac.
    monkeypatch.setattr("benchmarks.engines.has_gpu", lambda: False)
    lines = [json.dumps({"category": c, "turns": ["Hello", "Unused"]}) for c in "aab"]
    (tmp_path / "d").write_text("\n".join(lines))
    flags = "--model", mistral, "--data", tmp_path / "d", "--per-category", 1, "-m", 6, "--json"
    peers = "--no-prior", "--peers", "mlx-lm", "transformers"
    rows = json.loads(command("bench", "run", *flags, *peers, "--draft-model", mistral).out)
    rows = {(row["engine"], row["setting"]): row for row in rows["results"]}
    assert {("mlx-lm", "plain"), ("transformers", "lookup 10")} < rows.keys()
    for setting in ("auto", "lookup", "ngram", "draft model", "auto and draft model"):
        row = rows["ours", setting]
        assert (row["replies"], row["changed_replies"]) == (2, 0)
        assert list(row["by_category"]) == ["a", "b"]


@pytest.mark.slow
def test_run_takes_a_draft_size_and_a_temperature(command, mistral):
    flags = "--model", mistral, "--per-category", 1, "-m", 13, "--temp", 1, "--n-draft", 5
    more = "--drafters", "--draft-model", mistral, "--per-prompt", "--by-depth", "--json"
    row = json.loads(command("bench", "run", *flags, *more).out)["results"][1]
    assert [(p["prompt"], p["passes"]) for p in row["prompts"]] == [(i, 2) for i in range(1, 6)]
    assert [d["acceptance"] for d in row["by_depth"]] == [1] * 5 and not row["changed_replies"]


def test_the_built_in_workload_has_five_kinds_of_prompt():
    assert len({category for category, _ in read_workload(None, None)}) == 5


def test_costs_prints_a_curve_that_replay_reads(tmp_path, command, mistral):
    out = command("bench", "costs", "--model", mistral, "--repeats", 1, "--json").out
    curve = json.loads(out)["relative"]
    assert list(curve) == [str(rows) for rows in range(1, 33)] and curve["1"] == 1
    (tmp_path / "c").write_text(out)
    (tmp_path / "r").write_text(json.dumps({"prompt_ids": [1], "tokens": [2, 3, 4]}))
    flags = "--drafter", "none", "--cost-curves", tmp_path / "c", "--json"
    assert (
        json.loads(command("bench", "replay", tmp_path / "r", *flags).out)["modelled_speedup"] == 1
    )


def test_several_sizes_make_one_curve(command, tmp_path):
    text = list(range(40))
    (path := tmp_path / "replies.jsonl").write_text(
        json.dumps({"prompt_ids": text, "tokens": text})
    )
    flags = "--drafter", "lookup", "--sizes", 0, 1, 3, "--curve", "flat"
    bars = [line.count("#") for line in command("bench", "replay", path, *flags).out.splitlines()]
    assert len(bars) == 5 and 0 < bars[2] < bars[3] < bars[4] == 30


def test_replay_takes_a_draft_model(command, refused, mistral, tmp_path):
    recorded = command("main", "--model", mistral, "--prompt", "Hi", "-m", 13, "--json").out
    (tmp_path / "r").write_text(recorded)
    arguments = "bench", "replay", tmp_path / "r", "--drafter", "model", "--draft-model", mistral
    score = json.loads(command(*arguments, "--json").out)
    assert score["tokens_per_pass"] == 4  # the model drafts its own reply
    (tmp_path / "r").write_text(json.dumps(json.loads(recorded) | {"model": None}))
    assert "--tokenizer" in refused(*arguments)


@pytest.mark.slow
def test_mistral_s_shape_is_forced_to_follow_the_recording(command, monkeypatch, mistral, tmp_path):
    monkeypatch.setattr("benchmarks.mistral_shape.MISTRAL_7B", NARROW)
    copied = list(range(1000, 1060))
    (tmp_path / "r").write_text(json.dumps({"prompt_ids": [1, *copied], "tokens": copied}))
    done = command("bench", "mistral-shape", tmp_path / "r", "--layers=1", "--draft-model", mistral)
    cells = [line.split("|") for line in done.out.splitlines()[2:]]
    per_pass = {row[1].strip(): float(row[-3]) for row in cells}
    assert per_pass.pop("ours, plain") == 1
    assert list(per_pass) == ["ours, auto", "ours, auto and draft model"]
    assert min(per_pass.values()) > 1  # random weights would not copy by themselves


def test_a_sweep_labels_each_row_with_both_sizes_and_draws_a_picture(command, tmp_path):
    text = list(range(5, 25))
    (path := tmp_path / "r").write_text(json.dumps({"prompt_ids": text, "tokens": text}))
    flags = path, "--drafter", "ngram", "--sizes", 1, 4, "--ngram-sizes", 1, 2, "--by-depth"
    results = json.loads(command("bench", "replay", *flags, "--json").out)["results"]
    assert [(x["ngram_max"], x["n_draft"]) for x in results] == [(1, 1), (1, 4), (2, 1), (2, 4)]
    done = command("bench", "replay", *flags, "--picture", tmp_path / "a.svg")
    assert "n draft" in done.out and "n-grams up to 2" in (tmp_path / "a.svg").read_text()


def test_replay_takes_the_prior_from_the_recorded_model_or_says_that_it_is_off(
    command, ask, mistral, tmp_path
):
    reply = ask("Hi")
    for model, tokenizer in [(str(mistral), str(mistral)), ("./absent", None), (None, None)]:
        (tmp_path / "r").write_text(json.dumps(reply | {"model": model}))
        done = command("bench", "replay", tmp_path / "r", "--json")
        assert json.loads(done.out)["tokenizer"] == tokenizer
        assert ("without its prior" in done.err) == (tokenizer is None)
