"""Each family's thoughts and calls, through every protocol and front end."""

import json
import random
from contextlib import contextmanager

import anthropic
import openai
import pytest

import prompt_lookup as pl
from dialects import BORROWED, DIALECTS, Actor, tokenizer_for
from fakes import Guessing
from prompt_lookup.chat.formats import nearest_effort
from prompt_lookup.chat.replies.events import Arguments, Call, End, Text, Thought
from prompt_lookup.chat.replies.reply_format import ReplyFormat
from prompt_lookup.chat.replies.splitter import Splitter
from prompt_lookup.engine.building import encode
from prompt_lookup.engine.query import Query
from servers import HELLO, chat, quickly_made, serving

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
POINT = {"type": "object", "properties": {"x": NUMBER, "y": NUMBER}, "required": ["x", "y"]}
SCHEMA = {
    "type": "object",
    "properties": {
        "path": TEXT,
        "offset": NUMBER,
        "limit": {"allOf": [NUMBER]},
        "mode": {"enum": ["fast", "slow"]},
        "deep": {"type": "boolean"},
        "where": {"oneOf": [{"$ref": "#/$defs/point"}, {"type": "null"}]},
        "route": {"type": "array", "items": {"$ref": "#/$defs/point"}},
        "note": {"anyOf": [TEXT, {"type": "null"}]},
        "version": TEXT,
    },
    "required": ["path"],
    "additionalProperties": False,
    "$defs": {"point": POINT},
}
ARGUMENTS = {
    "limit": 20,
    "version": "12",
    "route": [{"y": 2, "x": 1}],
    "note": None,
    "where": {"x": 3, "y": 4},
    "deep": True,
    "mode": "slow",
    "path": "a \"b\" 'c' }\n\\ é, d=1)",
    "offset": -100,
}
READ = {"name": "read", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": f} for f in (READ, {"name": "ring"})]
every_dialect = pytest.mark.parametrize("name", DIALECTS)


@contextmanager
def stage(dialect, folder):
    tokenizer = tokenizer_for(dialect, folder)
    actor = Actor(tokenizer)

    def knowing():  # the actor spells letter by letter, and so this saves most of the passes
        return Guessing(lambda seen: actor.ids[len(seen) - actor.start :][:20])

    with serving(actor, tokenizer, drafter=knowing, max_tokens=900) as client:
        yield actor, client


def calls_of(reply):
    calls = reply.choices[0].message.tool_calls or ()
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


def by_chat(client, history, result):
    if result:
        call = history[-1]["tool_calls"][0]
        history.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    reply = chat(client, history, tools=TOOLS)
    history.append(said := reply.choices[0].message.to_dict())
    return said.get("reasoning_content"), said["content"] or "", calls_of(reply)


def by_messages(client, history, result):
    if result:
        block = {"type": "tool_result", "tool_use_id": history[-1]["content"][-1]["id"]}
        history.append({"role": "user", "content": [block | {"content": result}]})
    theirs = anthropic.Anthropic(
        base_url=str(client.base_url)[: -len("v1/")], api_key="-", **quickly_made(anthropic)
    )
    tools = [{"name": "read", "input_schema": SCHEMA}]
    asked = {"model": "any", "max_tokens": 900, "messages": history, "tools": tools}
    with theirs, theirs.messages.stream(**asked) as stream:
        streamed = [block.to_dict() for block in stream.get_final_message().content]
        blocks = [block.to_dict() for block in theirs.messages.create(**asked).content]
    assert [{key: a[key] for key in b} for a, b in zip(streamed, blocks, strict=True)] == blocks
    history.append({"role": "assistant", "content": blocks})
    calls = [(block["name"], block["input"]) for block in blocks if "input" in block]
    return blocks[0]["thinking"], "".join(block.get("text", "") for block in blocks), calls


def by_responses(client, history, result):
    if result:
        output = {"type": "function_call_output", "call_id": history[-1]["call_id"]}
        history.append(output | {"output": result})
    asked = {"model": "any", "input": history, "tools": [{"type": "function", **READ}]}
    reply = client.responses.create(**asked)
    events = client.responses.create(**asked, stream=True)
    deltas = "".join(event.delta for event in events if event.type.endswith(".delta"))
    items = [item.to_dict() for item in reply.output]
    assert deltas == "".join(x.get("arguments") or x["content"][0]["text"] for x in items)
    history += items
    calls = [(x["name"], json.loads(x["arguments"])) for x in items if "arguments" in x]
    return items[0]["content"][0]["text"], reply.output_text, calls


@pytest.mark.slow
@every_dialect
def test_a_thought_a_call_its_result_and_another_turn_go_round(name, tmp_path):
    """One dialect goes by every route, and each of the others by one."""
    dialect = DIALECTS[name]
    with stage(dialect, tmp_path) as (actor, client):
        routes = by_chat, by_messages, by_responses
        for ask in routes if name == "gpt-oss" else [routes[list(DIALECTS).index(name) % 3]]:
            history = list(HELLO)
            actor.line = dialect.thought.format("Hm.") + dialect.call("read", {"path": "a.txt"})
            assert ask(client, history, None) == ("Hm.", "", [("read", {"path": "a.txt"})])
            written = actor.prompt + actor.line
            actor.line = dialect.thought.format("So.") + dialect.answer.format("It is empty.")
            assert ask(client, history, "RESULT") == ("So.", "It is empty.", [])
            assert actor.prompt.startswith(written) and "RESULT" in actor.prompt
            history.append({"role": "user", "content": "Sure?"})
            assert ask(client, history, None) == ("So.", "It is empty.", [])
            assert "It is empty." in actor.prompt and "Understood" not in actor.prompt


@pytest.mark.slow
@every_dialect
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_arguments_come_in_any_order_with_their_types_or_not_at_all(name, choice, tmp_path):
    dialect = DIALECTS[name]
    with stage(dialect, tmp_path) as (actor, client):
        for function, arguments in (("read", ARGUMENTS), ("ring", {})):
            actor.line = dialect.thought.format("Hm.") + dialect.call(function, arguments)
            reply = chat(client, tools=TOOLS, tool_choice=choice)
            ((called, got),) = calls_of(reply)
            assert (called, json.dumps(got)) == (function, json.dumps(arguments))
            assert reply.choices[0].message.reasoning_content == "Hm."


@pytest.mark.slow
@every_dialect
def test_a_call_that_breaks_its_schema_is_not_let_through(name, tmp_path):
    dialect = DIALECTS[name]
    with stage(dialect, tmp_path) as (actor, client):
        for wrong in ({"limit": 1}, {"path": "a", "mode": "other"}, {"path": "a", "unknown": 1}):
            actor.line = dialect.thought.format("") + dialect.call("read", wrong)
            asked = {"model": "any", "messages": HELLO, "tools": TOOLS, "max_tokens": 150}
            assert ("read", wrong) not in calls_of(client.chat.completions.create(**asked))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen-json", "qwen-xml", "glm", "lfm", "gemma4", "mistral"])
def test_a_call_in_a_thought_counts_only_if_the_thought_is_never_closed(name, tmp_path):
    dialect = DIALECTS[name]
    call, opening = dialect.call("read", {"path": "a"}), dialect.thought.partition("{}")[0]
    with stage(dialect, tmp_path) as (actor, client):
        actor.line = f"{opening}Hm. {call}"
        assert calls_of(chat(client, tools=TOOLS)) == [("read", {"path": "a"})]
        actor.line = dialect.thought.format(f"Not {call} yet.") + "No."
        said = chat(client, tools=TOOLS).choices[0].message
        assert (said.reasoning_content, said.content) == (f"Not {call} yet.", "No.")
        assert not said.tool_calls


@every_dialect
def test_the_events_do_not_depend_on_where_the_text_is_cut(name, tmp_path):
    """Explore random ways to cut a reply with a thought and a tool call into streamed pieces."""
    dialect, draw = DIALECTS[name], random.Random(0)
    tokenizer = tokenizer_for(dialect, tmp_path)
    reading = encode(Query("Hi"), Actor(tokenizer), tokenizer).reply_format
    reading = ReplyFormat(reading.format, reading.open_thought, tools={"read": SCHEMA})
    text = dialect.thought.format("a < b") + dialect.call("read", ARGUMENTS)
    for _ in range(20):
        cuts = [0, *sorted(draw.sample(range(len(text)), draw.randint(0, len(text)))), len(text)]
        splitter = Splitter(reading)
        events = [e for a, b in zip(cuts, cuts[1:], strict=False) for e in splitter.add(text[a:b])]
        events += splitter.add("", "stop")
        joined = {
            kind: "".join(event.text for event in events if isinstance(event, kind))
            for kind in (Thought, Text, Arguments)
        }
        assert (joined[Thought], joined[Text]) == ("a < b", "")
        assert json.loads(joined[Arguments]) == ARGUMENTS
        assert sum(isinstance(e, Call) for e in events) == 1 and events[-1] == End("tool_calls")


@every_dialect
def test_a_schema_begins_in_the_answer_and_a_thought_may_come_first(name, tmp_path):
    dialect = DIALECTS[name]
    tokenizer = tokenizer_for(dialect, tmp_path)
    actor = Actor(tokenizer, dialect.thought.format("Hm.") + dialect.answer.format('"yes"'))
    line = {"prompt": "Well?", "json_schema": {"enum": ["yes", "no"]}}
    (result,) = pl.generate_many(actor, tokenizer, [line], new_drafter=pl.AutoDrafter)
    assert (result["thought"], result["answer"], result["text"]) == ("Hm.", '"yes"', '"yes"')
    actor.line = dialect.thought.format("Hm. " * 99)
    (result,) = pl.generate_many(
        actor, tokenizer, [line | {"max_tokens": 120}], new_drafter=pl.AutoDrafter
    )
    assert len(result["thought"]) < 65 and json.loads(result["answer"]) in ("yes", "no")
    line["chat_template_kwargs"] = {"enable_thinking": False}
    (result,) = pl.generate_many(actor, tokenizer, [line], new_drafter=pl.AutoDrafter)
    assert not result["thought"] and json.loads(result["answer"]) in ("yes", "no")


@every_dialect
def test_the_command_line_tells_thought_from_answer(name, tmp_path, command, monkeypatch):
    dialect = DIALECTS[name]
    tokenizer = tokenizer_for(dialect, tmp_path)
    actor = Actor(tokenizer, dialect.thought.format("Hm.") + dialect.answer.format("Four."))
    monkeypatch.setattr(pl, "load", lambda *_: (actor, tokenizer))
    ran = command("main", "--chat", "--no-prior", stdin=b"2+2?\nSure?\n")
    assert (ran.code, ran.out, ran.err.count("Hm.")) == (0, "Four.\nFour.\n", 2)
    (file := tmp_path / "a.py").write_text("x = 1\n")
    actor.line = "x = 2\n```"
    assert not command("main", "--edit", file, "--prompt", "1 to 2.", "--write", "--no-prior").code
    before = actor.prompt.rpartition("assistant")[2].removesuffix("```python\n")
    assert before.count("<think>") == before.count("</think>") and file.read_text() == "x = 2\n"
    assert before.endswith(dialect.answer.format(""))


def test_a_family_that_only_mlx_lm_can_read_makes_calls_too(tmp_path):
    with stage(BORROWED, tmp_path) as (actor, client):
        actor.line = "Wait. " + BORROWED.call("read", {"path": "a", "offset": 3})
        reply = chat(client, tools=TOOLS)
        assert calls_of(reply) == [("read", {"path": "a", "offset": 3})]
        assert reply.choices[0].message.content == "Wait."
        actor.line = DIALECTS["smollm3"].call("ring", {})
        assert calls_of(chat(client, tools=TOOLS, tool_choice="required")) == [("ring", {})]


@pytest.mark.slow
@every_dialect
def test_no_history_that_a_client_builds_is_refused_or_loses_words(name, tmp_path):
    picture = {"type": "image", "source": {"type": "base64", "data": "A" * 5_000_000}}
    found = {"type": "search_result", "title": "W1", "content": [{"type": "text", "text": "W2"}]}
    paper = {"type": "document", "source": {"type": "text", "data": "W3"}}
    uses = [
        {"type": "tool_use", "id": "c1", "name": "read", "input": '{"path": "W4'},
        {"type": "tool_use", "id": "c2", "name": "read", "input": {"path": "W5"}},
    ]
    results = [{"type": "tool_result", "content": x} for x in ([found, picture], [paper])]
    messages = [
        {"role": "user", "content": [{"type": "tool_result", "content": "W6"}]},
        {"role": "assistant", "content": [{"type": "text", "text": "W7"}, *uses]},
        {"role": "user", "content": [*results, picture, {"type": "text", "text": "W8"}]},
        {"role": "system", "content": [{"type": "tool_addition", "tool": {"name": "W9"}}]},
    ]
    body = {"messages": messages, "system": "x-anthropic-billing-header: cch=1;\nW0"}
    body |= {"max_tokens": 0, "output_config": {"effort": "high"}}
    with stage(DIALECTS[name], tmp_path) as (actor, client):
        reply = client.post("/messages", body=body, cast_to=object)
    assert (reply["content"], reply["stop_reason"]) == ([], "max_tokens")
    assert all(f"W{i}" in actor.prompt for i in range(10)), actor.prompt
    assert not any(word in actor.prompt for word in ("billing", "AAA", "Understood"))
    assert actor.prompt.startswith("xhigh") == (name == "qwen-xml")


def test_tools_may_come_in_an_item_and_a_lone_picture_is_refused(tmp_path):
    dialect = DIALECTS["smollm3"]
    listed = {"type": "additional_tools", "tools": [{"type": "function", "name": "ring"}]}
    with stage(dialect, tmp_path) as (actor, client):
        actor.line = '<tool_call>\n{"name": "ring"}\n</tool_call>'
        (call,) = client.responses.create(model="any", input=[listed, *HELLO]).output
        assert (call.name, call.arguments) == ("ring", "{}") and "ring" in actor.prompt
        with pytest.raises(openai.BadRequestError, match="not text"):
            chat(client, [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}])
        anthropic.types.ModelInfo.model_validate(client.models.list().data[0].to_dict())


def test_an_unknown_effort_becomes_the_nearest():
    known = ["low", "medium", "xhigh"]
    got = [nearest_effort(x, known) for x in ("none", "minimal", "medium", "high", "max")]
    assert got == ["low", "low", "medium", "xhigh", "xhigh"]
    assert nearest_effort("low", ["none", "high"]) == "high"
