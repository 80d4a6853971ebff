"""Calls and thoughts as real models write them, and not only in the tidiest form."""

import json
import random
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
import tokenizers

from dialects import DIALECTS, Actor, bare, tokenizer_for
from prompt_lookup import Tokenizer
from prompt_lookup.chat.formats import CHANNELS, XML
from prompt_lookup.chat.infill import after_snippets, encode_infill
from prompt_lookup.chat.replies.constraint import constraint_for
from prompt_lookup.chat.replies.events import Arguments, Call, End, Text
from prompt_lookup.chat.replies.reply_format import ReplyFormat
from prompt_lookup.chat.replies.splitter import Splitter, thought_and_answer
from prompt_lookup.engine.building import encode
from prompt_lookup.engine.query import Query

WORDS = ["path", "n", "a_b"]
KEYS = [*WORDS, "due date", "src/a.py", "été", "x-id", "http://a.test/b", "C:\\tmp", "$top", "a,b"]
PIECES = [
    "ls",
    " ",
    "\n",
    "\t",
    '"',
    "'",
    "\\",
    "私",
    "🎉",
    "{",
    "}",
    "]",
    ")",
    ",",
    ":",
    "=",
    "<b>",
]
ROUNDS = 24
THEIR_PARSERS = {
    "qwen-json": "json_tools",
    "qwen-xml": "qwen3_coder",
    "glm": "glm47",
    "lfm": "pythonic",
    "gemma4": "gemma4",
    "mistral": "mistral",
}


def value_and_schema(draw, keys, depth=0):
    kind = draw.choice(
        ["string", "string", "integer", "number", "boolean", "null"]
        + ["array", "object"] * (depth < 2)
    )
    if kind == "object":
        return object_and_schema(draw, keys, depth + 1)
    if kind == "array":
        pairs = [value_and_schema(draw, keys, depth + 1) for _ in range(draw.randint(0, 2))]
        items = {"items": pairs[0][1]} if len(pairs) == 1 else {}
        return [value for value, _ in pairs], {"type": "array", **items}
    text = "".join(draw.choices(PIECES, k=draw.randint(0, 5)))
    values = {"string": draw.choice([text, text, "12", "true"]), "integer": draw.randint(-99, 99)}
    values |= {"number": draw.choice([0.5, -2.25, 1e-07]), "boolean": draw.random() < 0.5}
    return values.get(kind), {"type": kind}


def object_and_schema(draw, keys, depth=0, is_vague=False):
    pairs = {
        key: value_and_schema(draw, keys, depth) for key in draw.sample(keys, draw.randint(0, 3))
    }
    values = {key: value for key, (value, _) in pairs.items()}
    listed = {key: schema for key, (_, schema) in reversed(pairs.items())}
    for key, value in values.items():
        # Between tags, only a schema can tell the text 12 from the number.
        if is_vague and value not in ("12", "true", "{}"):
            listed[key] = draw.choice(
                [{}, True, {"description": "Any."}, {"anyOf": [{}, {"type": "string"}]}, None]
            )
    schema = {"type": "object", "properties": {k: x for k, x in listed.items() if x is not None}}
    if None in listed.values():
        return values, schema | {"additionalProperties": True}
    return values, draw.choice([schema, {"type": "object"}]) if depth else schema


def written(name, arguments, draw):
    """Write a call of the function f, with random white space wherever it is insignificant."""

    def gap():
        return draw.choice(["", "\n", "\n", " ", "\n\n", "\n  "])

    def padded(text):
        return (
            "\n" * (text[:1] == "\n" or not text or draw.random() < 0.5)
            + text
            + "\n" * (text[-1:] == "\n" or draw.random() < 0.5)
        )

    space = draw.choice(["", "", " "])

    def in_gemma(value):
        if isinstance(value, dict):
            return (
                "{" + f",{space}".join(f"{k}:{space}{in_gemma(x)}" for k, x in value.items()) + "}"
            )
        if isinstance(value, list):
            return "[" + f",{space}".join(map(in_gemma, value)) + "]"
        return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)

    layout = draw.choice([{}, {"indent": 2}, {"separators": (",", ":")}])
    layout["ensure_ascii"] = draw.random() < 0.5
    pairs = arguments.items()
    if name == "qwen-xml":
        inside = "".join(f"{gap()}<parameter={k}>{padded(bare(x))}</parameter>" for k, x in pairs)
        return f"<tool_call>{gap()}<function=f>{inside}{gap()}</function>{gap()}</tool_call>"
    if name == "glm":
        inside = "".join(
            f"{gap()}<arg_key>{k}</arg_key>{gap()}<arg_value>{bare(x)}</arg_value>"
            for k, x in pairs
        )
        return f"<tool_call>f{inside}{gap()}</tool_call>"
    if name == "gemma4":
        return f"<|tool_call>call:f{in_gemma(arguments)}<tool_call|>"
    if name == "lfm":
        inside = draw.choice([",", ", "]).join(f"{k}={x!r}" for k, x in pairs)
        return f"<|tool_call_start|>{gap()}[f({inside})]{gap()}<|tool_call_end|>"
    if name == "gpt-oss":
        kind = draw.choice(["", " json", "<|constrain|>json", " <|constrain|>JSON"])
        header = f"<|channel|>commentary to=functions.f{kind}<|message|>"
        return header + json.dumps(arguments, **layout)
    if name == "mistral":
        return f"[TOOL_CALLS]f[ARGS]{json.dumps(arguments, **layout)}"
    call = json.dumps({"name": "f", "arguments": arguments}, **layout)
    return f"<tool_call>{gap()}{call}{gap()}</tool_call>"


def read(reply_format, text, draw):
    """Parse the calls from a stream that is cut at random positions."""
    cuts = [0, *sorted(draw.sample(range(len(text)), draw.randint(0, len(text)))), len(text)]
    splitter, calls = Splitter(reply_format), []
    events = [e for a, b in zip(cuts, cuts[1:], strict=False) for e in splitter.add(text[a:b])]
    events += splitter.add("", "stop")
    assert events[-1] == End("tool_calls") and not any(isinstance(e, Text) for e in events), text
    for event in events:
        if isinstance(event, Call):
            calls.append("")
        elif isinstance(event, Arguments):
            calls[-1] += event.text
    return [*map(json.loads, calls)]


def is_let_through(tokenizer, reply_format, text, must_call):
    """Return True if the grammar allows each token, and then allows the reply to end."""
    actor = Actor(tokenizer, text)
    actor([0], actor.make_cache(), last_only=True)
    state = constraint_for(tokenizer, reply_format, None, must_call, 9999).start(actor)
    for token in [*actor.ids, tokenizer.eos_id]:
        if state.masked(np.zeros(actor.args.vocab_size), ())[token] < 0:
            return False
        state.advance([token])
    return True


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in DIALECTS if name != "smollm3"])
def test_random_arguments_and_white_space_come_back_as_they_went_in(name, tmp_path):
    """Explore random arguments, schemas and spacing, which the parser and grammar must accept."""
    tokenizer, draw = tokenizer_for(DIALECTS[name], tmp_path), random.Random(0)
    begun = encode(Query("Hi"), Actor(tokenizer), tokenizer).reply_format
    for i in range(ROUNDS):
        arguments, schema = object_and_schema(draw, KEYS, is_vague=i % 3 == 0)
        reply_format = replace(begun, tools={"f": schema})
        n_calls = 1 if name in ("lfm", "gpt-oss") else draw.randint(1, 2)
        calls = [written(name, arguments, draw) + draw.choice(["", "\n"]) for _ in range(n_calls)]
        text = DIALECTS[name].thought.format("Hm.") + "".join(calls)
        assert json.dumps(read(reply_format, text, draw)) == json.dumps([arguments] * n_calls), text
        assert is_let_through(tokenizer, reply_format, text, must_call=i % 2), (text, schema)


@pytest.mark.parametrize("name", THEIR_PARSERS)
def test_we_read_a_call_as_mlx_lm_does(name, tmp_path):
    """Explore random tool calls, with mlx-lm's parser for the same format as the reference."""
    theirs = import_module(f"mlx_lm.tool_parsers.{THEIR_PARSERS[name]}")
    format, draw = tokenizer_for(DIALECTS[name], tmp_path).format, random.Random(1)
    for _ in range(200):
        arguments, schema = object_and_schema(draw, WORDS)
        if name == "glm":  # its parser strips each value, though the template adds nothing
            arguments = {k: x.strip() if isinstance(x, str) else x for k, x in arguments.items()}
        text = written(name, arguments, draw)
        if name == "gemma4" and (", " in text or ": " in text):  # it takes only the tidy form
            continue
        inside = text.removeprefix(theirs.tool_call_start).removesuffix(theirs.tool_call_end)
        tools = [{"function": {"name": "f", "parameters": schema}}]
        expected = theirs.parse_tool_call(inside.strip(), tools)["arguments"]
        assert read(ReplyFormat(format, in_answer=True, tools={"f": schema}), text, draw) == [
            expected
        ]


@pytest.mark.parametrize(
    "schema, said, value",
    [
        (
            {"type": "string"},
            "\n<a>\n <parameter>1</parameter>\n</a>\n",
            "<a>\n <parameter>1</parameter>\n</a>",
        ),
        (
            {"type": "string"},
            '<parameter n="1">\n </parameter>\n',
            '<parameter n="1">\n </parameter>',
        ),
        ({"pattern": "^[0-9]+$"}, "12", "12"),
        ({"minimum": 1}, "12", 12),
    ],
)
def test_an_xml_value_keeps_its_own_tags_and_the_type_that_is_implied(
    schema, said, value, tmp_path
):
    tokenizer = tokenizer_for(DIALECTS["qwen-xml"], tmp_path)
    text = f"<tool_call><function=f><parameter=x>{said}</parameter></function></tool_call>"
    for whole in ({"properties": {"x": schema}}, {"additionalProperties": schema}):
        reply_format = ReplyFormat(XML, in_answer=True, tools={"f": whole})
        assert is_let_through(tokenizer, reply_format, text, must_call=True)
        assert all(read(reply_format, text, random.Random(i)) == [{"x": value}] for i in range(20))


def test_a_line_break_does_not_count_towards_a_string_s_length(tmp_path):
    tokenizer = tokenizer_for(DIALECTS["qwen-xml"], tmp_path)
    schema = {"properties": {"x": {"type": "string", "minLength": 2, "maxLength": 3}}}
    reply_format = ReplyFormat(XML, in_answer=True, tools={"f": schema})
    call = "<tool_call><function=f><parameter=x>{}</parameter></function></tool_call>"
    for text in ("a", "ab", "abc", "abcd"):
        for form in ("{}", "\n{}", "{}\n", "\n{}\n"):
            said = call.format(form.format(text))
            assert is_let_through(tokenizer, reply_format, said, True) == (len(text) in (2, 3))


@pytest.mark.parametrize("kind", ["", " json", "<|constrain|>json", " <|constrain|>JSON", " code"])
def test_no_header_of_gpt_oss_s_leaks(kind):
    text = f"<|channel|>analysis{kind}<|message|>Hm.<|end|><|start|>assistant"
    text += f'<|channel|>final{kind}<|message|>{{"a": 1}}'
    assert thought_and_answer(ReplyFormat(CHANNELS), text) == ("Hm.", '{"a": 1}')
    splitter = Splitter(ReplyFormat(CHANNELS))
    events = [event for letter in text for event in splitter.add(letter)]
    assert "".join(event.text for event in events if isinstance(event, Text)) == '{"a": 1}'
    unoffered = "<|channel|>commentary to=browser.open<|message|>{}"
    assert thought_and_answer(ReplyFormat(CHANNELS), unoffered)[1] == unoffered


def test_an_infill_begins_with_the_bos_and_ends_before_another_file(tmp_path):
    marks = "<bos> <|fim_prefix|> <|fim_suffix|> <|fim_middle|> <|file_separator|>"
    tokenizer_for(DIALECTS["smollm3"]._replace(controls=marks), tmp_path)
    library = tokenizers.Tokenizer.from_file(path := str(tmp_path / "tokenizer.json"))
    bos = [("<bos>", library.token_to_id("<bos>"))]
    library.post_processor = tokenizers.processors.TemplateProcessing(
        "<bos> $A", special_tokens=bos
    )
    library.save(path)
    tokenizer = Tokenizer(tmp_path)
    ids, ends = encode_infill(tokenizer, "a", "b")
    ids, _ = after_snippets(tokenizer, ids, [("c.py", "d")], 99)
    assert "<|file_separator|>" in ends and b"".join(map(tokenizer.spelling, ids)) == (
        b"<bos><|file_separator|>c.py\nd\n<|file_separator|>\n"
        b"<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"
    )
