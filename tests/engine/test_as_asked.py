"""A reply is what was asked for, or an error."""

import json

import openai
import pytest

import prompt_lookup as pl
from dialects import DIALECTS, Actor, tokenizer_for
from servers import HELLO, replying, serving

SCHEMA = {"type": "object", "properties": {"n": {"const": 1}}, "required": ["n"]}
SCHEMA["additionalProperties"] = False
NAMED = {"name": "count", "strict": True, "schema": SCHEMA}
WRONG = '{"wrong": true}'
FIELDS = [
    {"response_format": {"type": "json_schema", "json_schema": NAMED}},
    {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
    {"response_format": {"type": "json_schema", **NAMED}},
    {"response_format": {"type": "json_object", "schema": SCHEMA}},
    {"json_schema": SCHEMA},
    {"json_schema": NAMED},
    {"json_schema": json.dumps(SCHEMA)},
]
NO_SCHEMAS = [
    {"json_schema": {"name": "string", "age": "integer"}},
    {"json_schema": {"type": "object", "schema": SCHEMA}},
    {"response_format": {"type": "json_schema"}},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "count"}}},
    {"response_format": {"type": "json_object"}, "json_schema": SCHEMA},
    {"response_format": {"type": "regex"}},
]


def post(client, route="chat/completions", **fields):
    said = {"input" if route == "responses" else "messages": HELLO}
    return client.post(route, body=said | fields, cast_to=object)


@pytest.mark.slow
def test_the_server_honours_a_schema_in_any_form_or_refuses_it(tokenizer):
    with serving(replying(tokenizer, WRONG), tokenizer) as client:
        for fields in [*FIELDS, {"structured_outputs": {"json": SCHEMA}}, {"guided_json": SCHEMA}]:
            assert json.loads(post(client, **fields)["choices"][0]["message"]["content"]) == {
                "n": 1
            }
        for route in ("responses", "messages"):
            assert "wrong" not in json.dumps(post(client, route, json_schema=SCHEMA))
        for fields in [*NO_SCHEMAS, {"structured_outputs": {"regex": "a+"}}]:
            with pytest.raises(openai.BadRequestError):
                post(client, **fields)


def test_so_do_a_batch_a_file_and_a_grammar(tokenizer, command, say, tmp_path):
    model = replying(tokenizer, WRONG)
    lines = [{"prompt": "Count.", **fields} for fields in FIELDS + NO_SCHEMAS]
    results = list(pl.generate_many(model, tokenizer, lines, 1, pl.Drafter))
    assert [json.loads(x["text"]) for x in results[: len(FIELDS)]] == [{"n": 1}] * len(FIELDS)
    assert all("error" in result for result in results[len(FIELDS) :])
    say(WRONG)
    for form in (NAMED, FIELDS[0], {"name": "count", "parameters": SCHEMA}):
        (path := tmp_path / "schema.json").write_text(json.dumps(form))
        assert json.loads(command("main", "-p", "Count.", "--json-schema", path).out) == {"n": 1}
    decoder = pl.PromptLookupDecoder(model, grammar=pl.Grammar(tokenizer, NAMED))
    assert json.loads(tokenizer.decode(list(decoder.generate([1])))) == {"n": 1}


def test_other_servers_fields_are_honoured_or_refused(tokenizer):
    with serving(replying(tokenizer, "One, two."), tokenizer) as client:
        assert post(client, stop_sequences=[","])["choices"][0]["message"]["content"] == "One"
        turns = [{"role": "system", "content": "Be brief."}, *HELLO]
        counts = [
            post(client, **x)["usage"]["prompt_tokens"]
            for x in ({}, {"system": "Be brief."}, {"messages": turns})
        ]
        assert counts[0] < counts[1] == counts[2]
        for field in ({"adapters": "a"}, {"xtc_probability": 0.5}, {"guided_grammar": "a"}):
            for route in ("chat/completions", "responses", "messages"):
                with pytest.raises(openai.BadRequestError, match=next(iter(field))):
                    post(client, route, **field)
        with pytest.raises(openai.BadRequestError, match="system"):
            post(client, "completions", prompt="a", system="Be brief.")
        post(client, xtc_probability=0, adapters=None)


@pytest.mark.slow
def test_json_that_was_cut_is_a_failure_from_every_front_end(
    command, tokenizer, monkeypatch, tmp_path
):
    loaded = replying(tokenizer, text := '{"summary": "The tide came in."}'), tokenizer
    monkeypatch.setattr("prompt_lookup.runners.load.load", lambda *_: loaded)
    monkeypatch.setattr("prompt_lookup.batch.generate.load", lambda *_: loaded)
    (schema := tmp_path / "schema.json").write_text('{"type": "object"}')
    held = "--json-schema", schema, "--quiet"
    line = b'{"prompt": "Sum up."}\n'
    for way in (["-p", "Sum up."], ["--chat"], ["--batch", "-"]):
        done = command("main", *way, *held, "-m", 4, "--json", stdin=line)
        assert done.code == 1 and done.err.startswith("error: ")
        assert "--max-tokens" in json.loads(done.out)["error"]
    with pytest.raises(pl.InputError, match="JSON was cut"):
        pl.generate(None, "Sum up.", json_schema={"type": "object"}, max_tokens=4)

    n_tokens = len(json.loads(command("main", "-p", "a", *held, "--json").out)["tokens"])
    all_but_the_eos = command("main", "-p", "a", *held, "-m", n_tokens)
    assert (all_but_the_eos.code, all_but_the_eos.out) == (0, text + "\n")
    done = command("main", "--batch", "-", "-m", 4, stdin=line * 2)
    assert done.code == 0 and "2 of the replies were cut" in done.err


THOUGHT = "Rivers?\nMinho is the final one."
SAID = {
    "qwen-xml": f"{THOUGHT}\n</think>\n\n",
    "smollm3": f"<think>\n{THOUGHT}\n</think>\n\n",
    "gemma4": f"<|channel>thought\n{THOUGHT}<channel|>",
    "gpt-oss": f"<|channel|>analysis<|message|>{THOUGHT}<|end|>"
    "<|start|>assistant<|channel|>final<|message|>",
}


@pytest.mark.parametrize("name", SAID)
def test_a_stop_string_cuts_the_answer_and_not_the_thought(tmp_path, name):
    tokenizer = tokenizer_for(DIALECTS[name], tmp_path)
    model = Actor(tokenizer)
    model.line = SAID[name] + "Tagus, Minho\nand a final <one>."
    end = "<|end|>" if name == "gpt-oss" else "<channel|>" if name == "gemma4" else "</think>"
    answers = {"Minho": "Tagus, ", "\n": "Tagus, Minho", "final": "Tagus, Minho\nand a ", end: ""}
    answers["<"] = "Tagus, Minho\nand a final "
    lines = [{"prompt": "List rivers.", "stop": stop} for stop in answers]
    results = list(pl.generate_many(model, tokenizer, lines, 1, pl.Drafter))
    assert [(x["thought"].strip(), x["answer"]) for x in results] == [
        (THOUGHT, x) for x in answers.values()
    ]
    decoder, prompt = pl.PromptLookupDecoder(model), results[0]["prompt_ids"]
    pieces = pl.stream_text(decoder, tokenizer, prompt, stop="Minho")
    assert "".join(piece.text for piece in pieces) == results[0]["text"]
