"""The benchmark counts rightly. No test here depends on how long anything takes."""

import json

import pytest

from benchmarks.engines import Run
from benchmarks.run import Trial, summarise
from benchmarks.workload import read_workload


def test_replay_scores_a_reply_as_worked_out_by_hand(tmp_path, command):
    # After the 1, a draft of 2 3 4 yields 2 3 9; then 9 has no match, and one row yields 8.
    (tmp_path / "r").write_text(json.dumps({"prompt_ids": [1, 2, 3, 4], "tokens": [1, 2, 3, 9, 8]}))
    (tmp_path / "c").write_text(json.dumps({"other": {"1": 1}, "mine": {"1": 1, "7": 2}}))
    arguments = "bench", "replay", tmp_path / "r", "--drafter", "lookup", "--n-draft", 3
    curve = "--cost-curves", tmp_path / "c", "--curve", "mine"
    score = json.loads(command(*arguments, *curve, "--json").out)
    assert (score["tokens_per_pass"], score["modelled_speedup"]) == (4 / 2, 4 / (1.5 + 1))
    assert "| 1.600 " in command(*arguments, *curve).out


@pytest.mark.parametrize("drafter", ["lookup", "ngram", "auto"])
def test_replay_counts_the_passes_that_the_decoder_made(tmp_path, command, ask, drafter):
    flags = "--drafter", drafter, "--n-draft", 4
    reply = ask("--prompt", "Hello", "-m", 200, "--repetition-penalty", 0.5, *flags)
    (tmp_path / "r").write_text(json.dumps(reply))
    score = json.loads(command("bench", "replay", tmp_path / "r", *flags, "--json").out)
    assert score["passes"] == reply["passes"] < 190


def test_files_that_are_not_what_they_should_be_are_refused(tmp_path, refused):
    (path := tmp_path / "r").write_text('{"text": "no ids"}')
    assert "prompt_ids" in refused("bench", "replay", path)
    assert "no curve x" in refused("bench", "replay", path, "--curve", "x")
    assert "turns" in refused("bench", "run", "--data", path)


def test_speedups_are_ratios_of_total_speed_and_changes_are_counted():
    def trial(category, plain_seconds, tokens):
        plain, drafted = Run([1, 2, 3], 1.0, plain_seconds, 2), Run(tokens, 2.0, 1.0, 1)
        return Trial(category, 10, {("ours", "plain"): plain, ("ours", "auto"): drafted})

    row = summarise([trial("a", 4.0, [1, 2, 3]), trial("b", 0.5, [1, 2, 9])], "ours", "auto")
    assert (row["speedup"], row["speedup_range"]) == (2.25, [0.5, 4.0])
    assert row["by_category"] == {"a": 4.0, "b": 0.5}
    assert (row["tokens_per_pass"], row["prompt_tokens_per_second"]) == (2, 5)
    assert row["changed_replies"] == 1


def test_run_times_every_drafter_and_peer_on_a_spec_bench_file(tmp_path, command, mistral):
    lines = [json.dumps({"category": c, "turns": ["Hello", "Unused"]}) for c in "aab"]
    (tmp_path / "d").write_text("\n".join(lines))
    flags = "--model", mistral, "--data", tmp_path / "d", "--per-category", 1, "-m", 6, "--json"
    peers = "--peers", "mlx-lm", "transformers"
    rows = json.loads(command("bench", "run", *flags, *peers, "--draft-model", mistral).out)
    rows = {(row["engine"], row["setting"]): row for row in rows["results"]}
    assert {("mlx-lm", "plain"), ("transformers", "lookup 10")} < rows.keys()
    for setting in ("auto", "lookup", "ngram", "draft model"):
        row = rows["ours", setting]
        assert (row["replies"], row["changed_replies"]) == (2, 0)
        assert list(row["by_category"]) == ["a", "b"]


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
