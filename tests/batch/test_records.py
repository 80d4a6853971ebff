"""--batch over a CSV file, or JSON lines with keys of their own."""

import csv
import io
import json
import os
import sys
import threading

import pytest

import prompt_lookup as pl
from dialects import DIALECTS, Actor, tokenizer_for
from prompt_lookup.cli.batch_input import BatchInput
from prompt_lookup.cli.command import at_end
from prompt_lookup.cli.fields import Pattern

ROWS = [
    {"id": "007", "review": 'Broke, "sadly";\tso\nsad.', "temp": "hot"},
    {"id": "2", "review": "{id} <e> {{x}} é", "temp": ""},
]
ASK = "--prompt", "Kind? {review}"


def sheet(delimiter=",", **options):
    writer = csv.DictWriter(text := io.StringIO(), ROWS[0], delimiter=delimiter, **options)
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue()


@pytest.fixture
def batch(command, monkeypatch, tmp_path):
    tokenizer = tokenizer_for(DIALECTS["smollm3"], tmp_path / "model")
    monkeypatch.setattr(pl, "load", lambda *_: (Actor(tokenizer, "true"), tokenizer))

    def run(text, *flags, name="in.csv"):
        data = text if isinstance(text, bytes) else text.encode()
        (tmp_path / name).write_bytes(data)
        given = name if name == "-" else tmp_path / name
        done = command("main", "--batch", given, "--no-prior", "--parallel", 1, *flags, stdin=data)
        done.results = [json.loads(line) for line in done.out.splitlines()]
        return done

    run.encoded = tokenizer.encode_chat
    return run


@pytest.mark.parametrize("name", ["in.csv", "-"])
@pytest.mark.parametrize(
    "text",
    [
        sheet(),
        sheet(";", quoting=csv.QUOTE_ALL),
        sheet("\t", lineterminator="\n"),
        "\ufeff" + sheet().replace("\r\n", "\n").replace("\n", "\r\n"),
        sheet().replace("\r\n", "\r"),
        "sep=;\r\nReviews, March;;\r\n;;\r\n" + sheet(";").replace("\r\n", "\r\n;;\r\n\r\n"),
        sheet().replace("\r\n", ",,\r\n"),
        "\ufeff\n" + "\r\n".join(map(json.dumps, ROWS)),
    ],
    ids=["commas", "semicolons", "tabs", "windows", "old mac", "title", "empty columns", "json"],
)
def test_each_record_fills_in_the_prompt_as_text_and_comes_back(batch, text, name):
    done = batch(text, *ASK, name=name)
    assert done.code == 0 and [result["record"] for result in done.results] == ROWS
    for row, result in zip(ROWS, done.results, strict=True):
        assert result["prompt_ids"] == batch.encoded(f"Kind? {row['review']}")
        assert (result["id"], result["answer"]) == (row["id"], "true")


def test_a_lone_column_keeps_its_commas_and_a_schema_holds(batch, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"enum": ["no"]}')
    done = batch('review\nBad, sadly\n"a; ""b"""\n', *ASK, "--json-schema", schema)
    got = [(result["record"]["review"], result["text"]) for result in done.results]
    assert got == [("Bad, sadly", '"no"'), ('a; "b"', '"no"')]


@pytest.mark.parametrize(
    "text, prompt, cause",
    [
        (sheet(";"), "{reveiw}", "no column {reveiw}; in --prompt, use some of {id}, {review}"),
        (sheet(), "{review} {stars}", "no column {stars}"),
        (sheet(), "Kind?", "needs a --prompt with a field"),
        (json.dumps(ROWS[0]), "{reveiw}", "has no field {reveiw}"),
        (json.dumps(ROWS, indent=1)[:-1], "{review}", "correct its JSON"),
        ("review,review\n1,2\n", "{review}", "two columns named review"),
        ('id,review\n1,a\n2,"b\n3,c\n', "{review}", "line 3 of"),
        (sheet().encode("cp1252"), "{review}", "UTF-8"),
        (sheet().encode("utf-16-le"), "{review}", "UTF-8"),
        ("review\n" + "a" * 5_000_000, "{review}", "limit of 4 MB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_is_named_before_the_model_loads(refused, tmp_path, text, prompt, cause):
    (path := tmp_path / "in.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    assert cause in refused("main", "--model", "./absent", "--batch", path, "--prompt", prompt)


def test_one_bad_row_is_named_first_and_the_others_go_on(batch):
    done = batch("id,review\n1\n2,Bad, sadly\n3,Fine\n", *ASK)
    short, long, good = done.results
    assert "no field {review}" in short["error"] and "more cells" in long["error"]
    assert done.code == 1 and good["line"] == 4 and done.err.startswith("2 of the lines")
    comment, record = batch('# March\n{"review": "Fine"}', *ASK, name="in.jsonl").results
    assert "line of JSON" in comment["error"] and record["prompt_ids"] == good["prompt_ids"]


def test_requests_stay_requests_and_a_record_may_share_their_keys(batch):
    lines = [{"prompt": "Hi", "id": 1}, {"prompt": "Hi", "reply": "Ho"}, {"body": "b", "prompt": 5}]
    done = batch("\n".join(map(json.dumps, lines)), "--prompt", "Say {prompt}", name="in.jsonl")
    expected = ["Hi\n\nSay {prompt}", "Say Hi", "Say 5"]
    assert [x["prompt_ids"] for x in done.results] == [*map(batch.encoded, expected)]
    assert "{prompt} is not filled in" in done.err
    assert "{review}" in batch(json.dumps(ROWS[0]), name="in.jsonl").results[0]["error"]


def test_braces_that_name_no_field_stay():
    pattern = Pattern('{{a}} {a} {cost ($)} {yes, no} {} {"b": {"c": 1}}')
    record = {"a": [1, "é"], "cost ($)": None}
    assert pattern.filled(record) == '{a} [1, "é"]  {yes, no} {} {"b": {"c": 1}}'
    assert (pattern.missing(record), pattern.missing(["cost ($)"])) == (None, "a")


def test_a_table_resumes_unless_a_record_has_changed(batch, tmp_path):
    flags = *ASK, "--output", (output := tmp_path / "out.jsonl")
    batch(sheet(), *flags)
    first, second = output.read_bytes().splitlines(keepends=True)
    output.write_bytes(first + second[:40])
    assert batch(sheet(";"), *flags).code == 0 and output.read_bytes().startswith(first)
    assert [json.loads(x)["record"] for x in output.read_bytes().splitlines()] == ROWS
    assert "another input" in batch(sheet().replace("hot", "cold"), *flags).err


def test_a_pipe_of_records_is_read_as_it_comes_and_a_piped_table_whole(monkeypatch):
    def piped(data):
        reading, writing = os.pipe()
        os.write(writing, data)
        monkeypatch.setattr(sys, "stdin", at_end.enter_context(os.fdopen(reading)))
        return writing

    with at_end:
        writing = piped(b'{"a": 1}\n{"a": 2}\n{"a"')
        entries = BatchInput("-", "{a}").entries()
        assert [next(entries).request, next(entries).record] == [{"prompt": "1"}, {"a": 2}]
        assert next(entries) is None
        os.write(writing, b": 3}")
        os.close(writing)
        assert [entry.number for entry in entries] == [3]

        writing = piped(b"a\n1\n")
        threading.Timer(0.05, lambda: (os.write(writing, b"2\n"), os.close(writing))).start()
        assert [x.record for x in BatchInput("-", "{a}").entries()] == [{"a": "1"}, {"a": "2"}]


def test_an_instruction_follows_the_user_s_last_words_in_every_form(batch):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    system = {"role": "developer", "content": "S"}
    lines = [
        {"messages": ["a\n\nb"], "system": "S"},
        {"messages": [system, {"role": "user", "content": parts}]},
        {"body": {"messages": [system, {"role": "user", "content": "a\n\nb"}]}},
        {"messages": ["a", "b"]},
        {"body": {"messages": [{"role": "assistant", "content": "b"}]}},
    ]
    done = batch("\n".join(map(json.dumps, lines)), "--prompt", "Why?", name="in.jsonl")
    assert [result["prompt_ids"] for result in done.results] == [
        *[batch.encoded("a\n\nb\n\nWhy?", "S")] * 3,
        batch.encoded(["a", "b", "Why?"]),
        batch.encoded([{"role": "assistant", "content": "b"}, {"role": "user", "content": "Why?"}]),
    ]
