"""Every row of a batch is answered from the right text, and a cut reply is always reported."""

import json

import pytest

import prompt_lookup as pl
from fakes import saying
from prompt_lookup.cli.batch_input import BatchInput
from prompt_lookup.cli.command import at_end


@pytest.fixture
def asked(tmp_path):
    """The prompts that a file gives, with None for a line that gets an error."""

    def read(name, text, prompt="{review}"):
        (tmp_path / name).write_text(text)
        with at_end:
            requests = [x.request for x in BatchInput(str(tmp_path / name), prompt).entries()]
        return [None if isinstance(x, Exception) else x["prompt"] for x in requests]

    return read


@pytest.mark.parametrize("title", ["", "Review\n", "Review,\n\n", "Exported,today\n\n"])
def test_a_header_may_be_in_another_letter_case_and_below_a_title(asked, title):
    assert asked("a.csv", title + "Kind,Review\nask,Loud?\nreview,Fast\n") == ["Loud?", "Fast"]


@pytest.mark.parametrize(
    "text",
    ["Kind,Text\nask,\nreview,Fast\n", ",Kind,Text\n0,review,Fast\n", "Kind\nask\nreview\nrant\n"],
)
def test_a_row_of_data_is_never_the_header(asked, text):
    with pytest.raises(pl.InputError, match="has no column {review}"):
        asked("a.csv", text)


@pytest.mark.parametrize(
    "cells", [['"Great, I thought', "Bad.", 'It is 15"'], ['"Great" he said', "Bad."], ['"Open']]
)
def test_a_quote_in_an_unquoted_tsv_file_is_text(asked, cells):
    assert asked("a.tsv", "id\treview\n" + "".join(f"1\t{x}\n" for x in cells)) == cells


def test_a_quoted_tsv_file_keeps_its_cells_of_several_lines(asked):
    assert asked("a.tsv", 'id\treview\n1\t"a\nb ""c"""\n2\td\n') == ['a\nb "c"', "d"]


@pytest.mark.parametrize("field", ["Rating(1-5)", "Why?", "% done", "Name,first"])
def test_a_mistyped_field_is_refused(asked, field):
    with pytest.raises(pl.InputError, match="has no (column|field)"):
        asked("a.csv", 'review,Rating (1-5),"Name, first"\na,1,b\n', f"{{review}} {{{field}}}")


@pytest.mark.parametrize("field", ["Why?", "yes/no"])
def test_a_record_that_lacks_a_field_gets_an_error(asked, field):
    lines = f'{{"review": "a"}}\n{{"review": "b", "{field}": "c"}}\n'
    assert asked("a.jsonl", lines, f"{{review}} {{{field}}} {{x, y}}") == [None, "b c {x, y}"]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_is_a_file_of_records(asked, indent):
    text = json.dumps([{"review": "a"}, {"review": "b"}], indent=indent)
    assert asked("a.json", text) == ["a", "b"]


def test_a_record_that_is_nested_too_deeply_gets_an_error(asked):
    deep = '{"review": ' + "[" * 900 + "]" * 900 + "}\n"
    assert asked("a.jsonl", deep + '{"review": "a"}') == [None, "a"]


def test_a_whole_number_may_have_a_point(ask):
    line = b'{"prompt": "Hi", "max_tokens": 2.0, "seed": 1.0, "top_k": 3.0}'
    assert len(ask("--batch", "-", stdin=line)["tokens"]) == 2


@pytest.mark.parametrize("records_the_limit", [True, False])
def test_raising_the_limit_keeps_the_replies_that_ended_and_redoes_the_others(
    command, refused, say, tmp_path, records_the_limit
):
    (requests := tmp_path / "r").write_text('{"prompt": "a", "stop": "two"}\n{"prompt": "b"}\n')
    output = tmp_path / "out"

    def run(limit, runner=command):
        say("one two three four five six")
        done = runner("main", "--batch", requests, "--output", output, "-m", limit, "--quiet")
        return done, sorted(
            map(json.loads, output.read_text().splitlines()), key=lambda x: x["line"]
        )

    done, first = run(4)
    assert "were cut" in done.err
    if not records_the_limit:  # as earlier releases wrote it
        output.write_text(output.read_text().replace(', "max_tokens": 4', ""))
    for limit in (20, 30):
        done, later = run(limit)
        assert (done.code, done.err) == (0, "")
        assert later[0]["prefill_seconds"] == first[0]["prefill_seconds"]
        assert [result["finish_reason"] for result in later] == ["stop", "stop"]
    assert run(3, refused)[1] == later


def test_generate_many_has_the_limit_of_generate_and_reports_a_cut(tokenizer, caplog):
    def finish_reason(**settings):
        model = saying(tokenizer, "one two three " * 100)
        (result,) = pl.generate_many(model, tokenizer, ["Go."], new_drafter=pl.Drafter, **settings)
        return result["finish_reason"]

    assert finish_reason() == "stop" and not caplog.text
    assert finish_reason(max_tokens=3) == "length" and "was cut" in caplog.text


def test_quiet_still_reports_a_cut_reply(command, say):
    say("one two three")
    assert "was cut" in command("main", "-p", "Go.", "-m", 2, "--quiet").err


def test_any_origin_needs_a_key(refused, monkeypatch):
    monkeypatch.delenv("PROMPT_LOOKUP_API_KEY", raising=False)
    assert "--api-key" in refused("main", "--serve", "--port", 0, "--allowed-origins", "*")
