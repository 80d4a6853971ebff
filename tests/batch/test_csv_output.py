"""--output FILE.csv writes a table, and resumes it."""

import csv
import io
import json

import pytest

from servers import replying

REVIEWS = "id,review\n1,Great\n2,=cmd()\n3,-5\n"


@pytest.fixture
def batch(command, monkeypatch, tokenizer, tmp_path):
    def run(*flags, text=REVIEWS, answer="@yes", name="out.csv"):
        model = replying(tokenizer, answer)
        monkeypatch.setattr("prompt_lookup.runners.load.load", lambda *_: (model, tokenizer))
        (tmp_path / "in.csv").write_text(text, "utf-8")
        paths = "--batch", tmp_path / "in.csv", "--output", tmp_path / name
        done = command("main", *paths, "Kind? {review}", "--parallel", 1, *flags)
        done.text = (tmp_path / name).read_bytes().decode()
        done.rows = list(csv.reader(io.StringIO(done.text, newline="")))
        return done

    return run


def test_the_table_has_the_input_the_answer_and_no_formula(batch):
    assert batch().rows == [
        ["id", "review", "answer", "error"],
        ["1", "Great", "'@yes", ""],
        ["2", "'=cmd()", "'@yes", ""],
        ["3", "-5", "'@yes", ""],
    ]


def test_a_schema_gives_a_column_to_each_field(batch):
    fields = {"id": {"const": [1]}, "kind": {"const": True}}
    schema = {"properties": fields, "required": [*fields], "additionalProperties": False}
    answer = '{"id": [1], "kind": true}'
    rows = batch("--json-schema", json.dumps(schema | {"type": "object"}), answer=answer).rows
    assert rows[:2] == [["id", "review", "id_", "kind", "error"], ["1", "Great", "[1]", "true", ""]]


def test_the_delimiter_and_the_byte_order_mark_follow_the_input(batch):
    assert batch(text="\ufeffid;review\n1;é\n").text.startswith('\ufeff"id";"review";"answer"')


def test_a_failed_row_keeps_its_place_and_is_answered_once_it_is_fixed(batch):
    failed = batch(text="id,review\n1\n2,Good\n", answer="old")
    assert failed.code == 1 and "no field {review}" in failed.rows[1][-1]
    fixed = batch(text="id,review\n1,Bad\n2,Good\n", answer="new")
    assert fixed.rows[1:] == [["1", "Bad", "new", ""], ["2", "Good", "old", ""]]


@pytest.mark.parametrize("n_bytes_lost", [0, 1, 5, 12, 30, 1000])
def test_a_kill_loses_only_the_unfinished_rows(batch, tmp_path, n_bytes_lost):
    whole = batch(answer="old").text
    journal = tmp_path / "out.csv.resume.jsonl"
    results = sorted(journal.read_text().splitlines(keepends=True))
    journal.write_text("".join(results[:2]) + results[2][:20])
    first_rows = "".join(whole.splitlines(keepends=True)[:3])
    (tmp_path / "out.csv").write_bytes(
        first_rows[: max(len(first_rows) - n_bytes_lost, 0)].encode()
    )
    assert [row[2] for row in batch(answer="new").rows] == ["answer", "old", "old", "new"]


def test_an_edited_table_or_another_file_is_never_overwritten(batch, tmp_path):
    edited = batch().text.replace('"-5","\'@yes"', '"-5","no"').rstrip()
    for name in ("out.csv", "other.csv"):
        (tmp_path / name).write_bytes(edited.encode())
        done = batch(name=name)
        assert (done.code, done.text) == (1, edited)


def test_another_job_is_refused_until_the_table_is_deleted(batch, tmp_path):
    first = batch().text
    assert batch("--temp", 1).text == first
    (tmp_path / "out.csv").unlink()
    assert batch("--stop", "x", answer="new").rows[1][2] == "new"


def test_a_csv_that_holds_json_lines_still_resumes(batch):
    first = batch("--json", text="id,review\n1,Great\n").text
    done = batch()
    assert done.text.startswith(first) and "JSON lines" in done.err
    assert sorted(json.loads(line)["line"] for line in done.text.splitlines()) == [2, 3, 4]
