"""What the server answers."""

import json
import shutil

import jsonschema
import numpy as np
import openai
import pytest
from openai.types import Completion

from fakes import Scripted
from folders import CHATML, CHATML_MARKS, V1, V3, edit_json, write_tekken
from prompt_lookup import Tokenizer, load
from servers import HELLO, chat, replying, serving

CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "$defs": {"city": {"enum": ["Oslo", "Köln"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "clock"}},
]
CALLS = ['{"name": "weather", "arguments": {"city": "Köln"}}', '{"name": "clock", "arguments": {}}']
SPELLINGS = {
    "list": ["[TOOL_CALLS]", f" [{', '.join(CALLS)}]"],
    "id-args": ["[TOOL_CALLS]", "weather", "[CALL_ID]", "abcdef123", "[ARGS]", '{"city": "Köln"}']
    + ["[TOOL_CALLS]", "clock", "[ARGS]", "{}"],
    "args": ["[TOOL_CALLS]", "weather", "[ARGS]", '{"city":"Köln"}']
    + ["[TOOL_CALLS]", "clock", "[ARGS]", "{}"],
    "xml": [
        "\n<tool_call>\n<function=weather>\n<parameter=city>\nKöln\n</parameter>\n</function>"
        "\n</tool_call>\n<function=clock>\n</function>"
    ],
    "tagged": ["".join(f"\n<tool_call>\n{call}\n</tool_call>" for call in CALLS)],
}


@pytest.fixture(scope="module")
def client(mistral):
    with serving(*load(mistral), max_tokens=12) as client:
        yield client


@pytest.fixture(scope="module")
def styled(tmp_path_factory):
    """A tokenizer for each tool style."""
    folders = {style: tmp_path_factory.mktemp(style) for style in SPELLINGS}
    shutil.copy(V3, folders["list"] / "tokenizer.model.v3")
    write_tekken(folders["id-args"], "v11")
    write_tekken(folders["args"], "v13")
    shutil.copy(V1, folders["tagged"] / "tokenizer.model")
    added = {str(32000 + i): {"content": x, "special": True} for i, x in enumerate(CHATML_MARKS)}
    path = folders["tagged"] / "tokenizer_config.json"
    edit_json(path, chat_template=CHATML, added_tokens_decoder=added, eos_token="<|im_end|>")
    shutil.copytree(folders["tagged"], folders["xml"], dirs_exist_ok=True)
    edit_json(folders["xml"] / path.name, chat_template="{# <function= #}" + CHATML)
    for folder in folders.values():
        edit_json(folder / "config.json", model_type="mistral")
    tokenizers = {style: Tokenizer(folder) for style, folder in folders.items()}
    assert all(each.tool_style == style for style, each in tokenizers.items())
    return tokenizers


@pytest.mark.slow
@pytest.mark.parametrize(
    "options, flags",
    [
        ({"temperature": 0}, []),
        ({"max_tokens": 5, "model_is": "ignored"}, ["-m", 5]),
        ({"max_completion_tokens": 7}, ["-m", 7]),
        ({"stop": "e"}, ["--stop", "e"]),
        (
            {"temperature": 0.9, "top_p": 0.5, "seed": 3},
            ["--temp", 0.9, "--top-p", 0.5, "--seed", 3],
        ),
    ],
)
def test_the_text_is_the_command_line_s(client, ask, options, flags):
    parts = [{"type": "text", "text": "Hello"}, {"type": "text", "text": "[INST]"}]
    messages = [{"role": "developer", "content": "S"}, {"role": "user", "content": parts}]
    reply = chat(client, messages, extra_body=options)
    expected = ask("--system", "S", "--prompt", "Hello\n\n[INST]", *flags)
    assert reply.choices[0].message.content == expected["text"]
    assert reply.choices[0].finish_reason == expected["finish_reason"]
    counts = len(expected["prompt_ids"]), len(expected["tokens"])
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == counts

    expected = ask("--raw", "--prompt", "Hello", *flags)
    for prompt in ("Hello", ["Hello"], expected["prompt_ids"]):
        asked = {"model": "any", "prompt": prompt, "extra_body": options}
        whole = Completion.model_validate(client.completions.create(**asked).to_dict())
        streamed = "".join(
            c.choices[0].text for c in client.completions.create(**asked, stream=True)
        )
        assert whole.choices[0].text == streamed
        assert streamed == expected["text"]


def test_defaults_and_harmless_fields_pass(client):
    harmless = {"n": 1, "frequency_penalty": 0.0, "logit_bias": {}, "logprobs": False, "stop": None}
    harmless |= {"user": "u", "store": False, "metadata": {}, "tools": [], "tool_choice": "auto"}
    harmless |= {"response_format": {"type": "text"}, "seed": -1, "top_k": -1}
    assert chat(client, extra_body=harmless).choices == chat(client).choices
    assert [model.id for model in client.models.list()] == ["tiny"]


@pytest.mark.parametrize(
    "field",
    {
        "n": 17,
        "top_logprobs": 21,
        "logit_bias": {"99999": 1},
        "presence_penalty": 3,
        "functions": [{"name": "f"}],
        "temperature": "hot",
        "top_p": 2,
        "max_tokens": 0,
        "stop": ["a"] * 1001,
        "tool_choice": "required",
        "tools": [{"type": "function", "function": {"name": "f"}}] * 1001,
        "response_format": {
            "type": "json_schema",
            "json_schema": {"schema": {"not": {"enum": [1]}}},
        },
        "prediction": {"type": "other"},
        "messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}],
    }.items(),
    ids=lambda field: field[0],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(client, field):
    with pytest.raises(openai.BadRequestError, match=field[0]) as refusal:
        chat(client, extra_body=dict([field]))
    assert refusal.value.param == field[0]


@pytest.mark.slow
def test_a_prediction_saves_passes_for_its_own_request_alone(tokenizer):
    words = [f"w{i * 37 % 101}" for i in range(40)]
    model, guess = replying(tokenizer, " " + " ".join(words)), " ".join(words[:30]) + " and no more"

    def passes(**options):
        model.rows_fed.clear()
        return chat(client, **options), len(model.rows_fed)

    with serving(model, tokenizer) as client:
        plain, before = passes()
        predicted, with_it = passes(prediction={"type": "content", "content": guess})
        assert predicted.choices == plain.choices and with_it < 0.6 * before < 0.7 * passes()[1]
    details = predicted.usage.completion_tokens_details
    assert details.accepted_prediction_tokens == len(tokenizer.encode(guess, bos=False)) - 3
    assert details.rejected_prediction_tokens == 3


def test_a_response_format_holds_the_reply(client):
    wanted = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    reply = chat(client, response_format=wanted, max_tokens=50).choices[0]
    jsonschema.validate(json.loads(reply.message.content), CITY)
    reply = chat(client, response_format={"type": "json_object"}).choices[0]
    assert "".join(reply.message.content.split()).startswith(('{"', "{}"))


@pytest.mark.slow
@pytest.mark.parametrize("style", SPELLINGS)
def test_calls_come_back_as_tool_calls_and_are_taken_back(styled, style):
    tokenizer = styled[style]
    with serving(replying(tokenizer, "Let me see.", *SPELLINGS[style]), tokenizer) as client:
        (choice,) = chat(client, tools=TOOLS).choices
        said, calls = choice.message.content, choice.message.tool_calls
        assert (said, choice.finish_reason) == ("Let me see.", "tool_calls")
        found = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        assert found == [("weather", {"city": "Köln"}), ("clock", {})]
        results = [{"role": "tool", "tool_call_id": call.id, "content": "9"} for call in calls]
        later = chat(client, [*HELLO, choice.message, *results], tools=TOOLS)
        assert later.choices[0].message.tool_calls[0].id not in {call.id for call in calls}
        one = chat(client, tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls
        assert one == calls[:1]
        assert not chat(client, tools=TOOLS, tool_choice="none").choices[0].message.tool_calls
        create = client.chat.completions.create
        cut = create(model="", messages=HELLO, tools=TOOLS, max_tokens=14).choices[0]
        assert (cut.finish_reason, cut.message.tool_calls) == ("length", None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "style, choice",
    [
        *((style, "required") for style in SPELLINGS),
        ("args", {"type": "function", "function": {"name": "weather"}}),
    ],
)
def test_a_required_call_is_held_to_its_schema(styled, style, choice):
    tokenizer = styled[style]
    noise = np.random.default_rng(0).normal(size=(50, max(tokenizer.vocabulary.values()) + 1))
    model = Scripted(lambda seen: noise[len(seen) % 50], [tokenizer.eos_id], noise.shape[1])
    with serving(model, tokenizer, max_tokens=900) as client:
        (reply,) = chat(client, tools=TOOLS, tool_choice=choice).choices
    assert (reply.finish_reason, reply.message.content) == ("tool_calls", None)
    for function in (call.function for call in reply.message.tool_calls):
        schemas = {"weather": CITY} | ({"clock": {"const": {}}} if choice == "required" else {})
        jsonschema.validate(json.loads(function.arguments), schemas[function.name])


def test_a_model_with_no_tools_has_them_described_and_its_calls_read():
    model = replying(tokenizer := Tokenizer(V1), *SPELLINGS["tagged"])
    with serving(model, tokenizer) as client:
        message = chat(client, tools=TOOLS).choices[0].message
    assert [call.function.name for call in message.tool_calls] == ["weather", "clock"]
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "9 degrees"}
    text = tokenizer.decode(tokenizer.encode_chat([*HELLO, message.to_dict(), result], tools=TOOLS))
    assert text.index('"enum"') < text.index("Hello") < text.index(CALLS[0]) < text.index("9 deg")


@pytest.mark.slow
@pytest.mark.parametrize("style", SPELLINGS)
def test_a_call_that_the_model_opens_by_itself_is_held_to_its_schema(styled, style):
    tokenizer, opener = (
        styled[style],
        "[TOOL_CALLS]" if "[" in SPELLINGS[style][0] else "<tool_call>",
    )
    model = replying(tokenizer, "So.", opener, "{'name': wether, oops")
    schema = CITY | {"required": ["city", "days", "note"]}
    more = {
        "days": {"type": "integer", "minimum": 1, "maximum": 3},
        "note": {"type": "string", "maxLength": 5},
    }
    schema["properties"] = CITY["properties"] | more
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]
    with serving(model, tokenizer, max_tokens=400) as client:
        options = {"temperature": 1, "seed": 1, "parallel_tool_calls": False}
        message = chat(client, tools=tools, **options).choices[0].message
    assert message.content.startswith("So.")
    jsonschema.validate(json.loads(message.tool_calls[0].function.arguments), schema)


@pytest.mark.slow
def test_an_opener_in_a_thought_and_a_schema_that_cannot_be_enforced_do_no_harm(styled):
    tokenizer = styled["tagged"]
    model = replying(tokenizer, "<think>Use <tool_call> now.</think>", *SPELLINGS["tagged"])
    odd = {"name": "weather", "parameters": {"properties": {"x": {"uniqueItems": True}}}}
    with serving(model, tokenizer) as client:
        tools = [{"type": "function", "function": odd}, TOOLS[1]]
        message = chat(client, tools=tools).choices[0].message
    assert (message.reasoning_content, len(message.tool_calls)) == ("Use <tool_call> now.", 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "style, parts, thought, content",
    [
        ("args", ["[THINK]", "Two and two.", "[/THINK]", "Four."], "Two and two.", "Four."),
        ("tagged", ["<think>\nIs 1 < 2?\n</think>\n\nYes. \n"], "Is 1 < 2?", "Yes. \n"),
        ("tagged", ["<think>Never done"], "Never done", ""),
        ("tagged", ["\n<b> is not <think>"], None, "\n<b> is not <think>"),
    ],
)
def test_thinking_is_kept_out_of_the_content(styled, style, parts, thought, content):
    with serving(replying(tokenizer := styled[style], *parts), tokenizer) as client:
        message = chat(client).choices[0].message.to_dict()
    assert (message.get("reasoning_content"), message["content"]) == (thought, content)


@pytest.mark.slow
@pytest.mark.parametrize("cache_bytes", [10**9, 0])
def test_side_requests_do_not_evict_a_long_conversation(mistral, ask, cache_bytes):
    def send(*turns):
        said = [{"role": ["user", "assistant"][i % 2], "content": t} for i, t in enumerate(turns)]
        reply = client.chat.completions.create(model="any", messages=said)
        return reply.choices[0].message.content, reply.usage.prompt_tokens_details.cached_tokens

    long = "word " * 900
    with serving(*load(mistral), max_tokens=12, cache_bytes=cache_bytes) as client:
        first, cached = send(long)
        assert cached == 0
        for i in range(10):
            send(f"{i} title?")
        assert send(long, first, "And?")[1] > 900
        text, cached = send(half := "word " * 450 + "and then")
        assert text == ask("--prompt", half)["text"] and (cached == 448) == bool(cache_bytes)
        assert (send(long, first, "And?", "No.", "Why?")[1] > 900) == bool(cache_bytes)
