"""The three chat routes, through the official clients, and the fields that they share."""

import json
import random
import shutil
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import anthropic
import numpy as np
import openai
import pytest
from mistral_common.protocol.fim.request import FIMRequest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from openai.types.responses import Response

from fakes import Scripted
from folders import CHATML, CHATML_MARKS, V1, V3, V7, edit_json, write_tekken
from prompt_lookup import InputError, Tokenizer
from prompt_lookup.chat.infill import encode_infill
from prompt_lookup.engine.query import Query
from prompt_lookup.server import answer as answers
from prompt_lookup.server.bodies import ChatBody, read_body
from prompt_lookup.server.planner import Planner
from servers import HELLO, chat, quickly_made, replying, serving

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "weather", "description": "Today's."}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>'
STRICT = (  # like Ministral's and Gemma's, it refuses all but turns in alternation
    "{% set due = namespace(role='user') %}{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('late') }}"
    "{% elif m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if m.role != due.role or not m.content %}{{ raise_exception('out of turn') }}{% endif %}"
    "{% set due.role = 'user' if m.role != 'user' else 'assistant' %}{% endif %}{% endfor %}"
)


def templated(folder, template, marks=CHATML_MARKS):
    shutil.copy(V1, folder / "tokenizer.model")
    added = {str(32000 + i): {"content": x, "special": i < 2} for i, x in enumerate(marks)}
    settings = {"chat_template": template, "added_tokens_decoder": added, "eos_token": marks[1]}
    edit_json(folder / "tokenizer_config.json", **settings)
    return Tokenizer(folder)


@pytest.fixture(scope="module")
def chatml(tmp_path_factory):
    thoughts = CHATML.replace("{{ m.content }}", "{{ m.reasoning_content }} {{ m.content }}")
    switch = "{% if enable_thinking is false %}(no thoughts){% endif %}"
    return templated(tmp_path_factory.mktemp("chatml"), thoughts + switch)


@contextmanager
def clients(model, tokenizer, **options):
    """Both official clients, and a list of the prompts that the model has been given."""
    prompts, rule = [], model.rule
    model.rule = lambda seen: (len(seen) == model.start and prompts.append(seen)) or rule(seen)
    with serving(model, tokenizer, **options) as client:
        url = str(client.base_url).removesuffix("/v1/")
        with anthropic.Anthropic(
            base_url=url, api_key=client.api_key, **quickly_made(anthropic)
        ) as other:
            yield client, other, prompts


def post(client, path, body, **headers):
    with closing(HTTPConnection(client.base_url.host, client.base_url.port, timeout=30)) as link:
        link.request(
            "POST", path, json.dumps(body), {"Content-Type": "application/json", **headers}
        )
        response = link.getresponse()
        return response.status, response.read().decode()


@pytest.mark.slow
@pytest.mark.parametrize("streamed", [False, True])
def test_a_loop_of_call_result_and_answer_gives_the_same_prompts_on_every_route(chatml, streamed):
    model = replying(chatml, f"<think>Look.</think>One moment.\n{CALL}")
    with clients(model, chatml) as (client, other, prompts):

        def by_chat(said):
            tools = [{"type": "function", "function": TOOL | {"parameters": CITY}}]
            options = {"model": "", "tools": tools}
            options["messages"] = [{"role": "system", "content": "S"}, *said]
            if not streamed:
                return client.chat.completions.create(**options).choices[0].message
            return chat(client, options["messages"], tools=tools).choices[0].message

        def by_responses(said):
            tools = [{"type": "function", **TOOL, "parameters": CITY, "strict": False}]
            options = {"model": "", "instructions": "S", "input": said, "store": False}
            options["tools"] = [*tools, {"type": "web_search"}]
            if not streamed:
                return Response.model_validate(client.responses.create(**options).to_dict())
            with client.responses.stream(**options) as stream:
                deltas = [e.delta for e in stream if e.type.endswith("arguments.delta")]
                assert len(deltas) > 1 and json.loads("".join(deltas)) == {"city": "Köln"}
                return stream.get_final_response()

        def by_messages(said):
            system = [{"type": "text", "text": t} for t in ("x-anthropic-billing-header: 7", "S")]
            options = {"model": "", "system": system, "messages": said}
            options["tools"] = [TOOL | {"input_schema": CITY}]
            count = other.messages.count_tokens(**options).input_tokens
            if streamed:
                with other.messages.stream(**options, max_tokens=500) as stream:
                    message = stream.get_final_message()
            else:
                message = other.messages.create(**options, max_tokens=500)
            assert message.usage.input_tokens + message.usage.cache_read_input_tokens == count
            return message

        message = by_chat(HELLO)
        (call,) = message.tool_calls
        by_chat([*HELLO, message, {"role": "tool", "tool_call_id": call.id, "content": "9"}])
        expected = [prompts[0], prompts[-1]]
        assert "Look. One moment." in chatml.decode(expected[1])

        prompts.clear()
        thought, text, call = output = by_responses(HELLO).output
        assert (thought.content[0].text, text.content[0].text) == ("Look.", "One moment.")
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "9"}
        by_responses([*HELLO, *(item.to_dict() for item in output), result])
        assert prompts == expected

        prompts.clear()
        thought, text, call = (message := by_messages(HELLO)).content
        assert (thought.thinking, text.text, call.input) == (
            "Look.",
            "One moment.",
            {"city": "Köln"},
        )
        assert thought.signature and message.stop_reason == "tool_use"
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "9"}
        turns = [
            {"role": "assistant", "content": message.content},
            {"role": "user", "content": [result]},
        ]
        by_messages([*HELLO, *turns])
        assert prompts == expected


@pytest.mark.slow
def test_custom_tools_and_namespaces_come_back_as_they_were_offered(chatml):
    call = '<tool_call>\n{"name": "files__patch", "arguments": {"input": "a\\nb"}}\n</tool_call>'
    tools = [{"type": "namespace", "name": "files", "tools": [{"type": "custom", "name": "patch"}]}]
    with (
        serving(replying(chatml, call), chatml) as client,
        client.responses.stream(model="", input="Hi", tools=tools) as stream,
    ):
        (item,) = stream.get_final_response().output
    assert (item.type, item.namespace, item.name) == ("custom_tool_call", "files", "patch")
    assert item.input == "a\nb"


def test_each_route_checks_the_key_the_host_and_the_body(chatml):
    with clients(replying(chatml, "a b c"), chatml, api_key="key") as (client, _, _):
        for path in ("/v1/responses", "/v1/messages", "/v1/messages/count_tokens"):
            assert post(client, path, {})[0] == 401
            assert post(client, path, {}, Host="elsewhere.test", **{"x-api-key": "key"})[0] == 403
            for body in ([], {"input": [3], "messages": [3]}):
                status, text = post(client, path, body, **{"x-api-key": "key"})
                assert status == 400 and json.loads(text)["error"]["message"]


def test_each_route_reports_a_full_context_in_its_own_format(chatml):
    model = replying(chatml, "a b c", max_position_embeddings=100)
    long = "word " * 200
    with clients(model, chatml, api_key="key") as (client, other, _):
        assert client.models.list().data[0].context_length == 100
        with pytest.raises(anthropic.BadRequestError, match=r"too long: 2\d\d tokens > 99 maximum"):
            other.messages.create(model="", max_tokens=9, messages=[HELLO[0] | {"content": long}])
        *_, last = client.responses.create(model="", input=long, stream=True)
        assert (last.type, last.response.error.code) == (
            "response.failed",
            "context_length_exceeded",
        )


def test_a_request_to_continue_a_stored_response_is_refused(chatml):
    refusal = pytest.raises(openai.BadRequestError, match="previous_response_id")
    with clients(replying(chatml, "a b c"), chatml) as (client, _, _), refusal:
        client.responses.create(model="", input="a", previous_response_id="resp_1")


def test_each_route_says_why_a_reply_stopped(chatml):
    with clients(replying(chatml, "a b c"), chatml) as (client, other, _):
        assert (
            client.responses.create(model="", input="a", max_output_tokens=1).status == "incomplete"
        )
        stopped = other.messages.create(
            model="", max_tokens=999, messages=HELLO, stop_sequences=["b"]
        )
        assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "b")


def test_thinking_is_turned_off_in_each_protocol_s_way_and_a_last_turn_is_continued(chatml):
    with clients(replying(chatml, " friend"), chatml) as (client, other, prompts):
        for way in (
            {"reasoning_effort": "none"},
            {"chat_template_kwargs": {"enable_thinking": False}},
        ):
            client.chat.completions.create(model="", messages=HELLO, extra_body=way)
        client.responses.create(model="", input="Hello", reasoning={"effort": "none"})
        other.messages.create(model="", max_tokens=9, messages=HELLO, thinking={"type": "disabled"})
        assert [chatml.decode(ids).endswith("(no thoughts)") for ids in prompts] == [True] * 4
        begun = [*HELLO, {"role": "assistant", "content": "Dear"}]
        assert (
            other.messages.create(model="", max_tokens=9, messages=begun).content[0].text
            == " friend"
        )
        assert chatml.decode(prompts[-1]).endswith("assistant\n\nDear")


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_a_stream_shows_life_and_health_answers_while_the_model_is_busy(chatml, monkeypatch, path):
    monkeypatch.setattr(answers, "HEARTBEAT", 0.01)
    free = threading.Event()
    with serving(Scripted(lambda _: free.wait(30) and 5, vocab=32002), chatml) as client:
        links = [
            HTTPConnection(client.base_url.host, client.base_url.port, timeout=20) for _ in "ab"
        ]
        body = json.dumps({"messages": HELLO, "input": "Hello", "stream": True})
        links[0].request("POST", path, body, {"Content-Type": "application/json"})
        stream = links[0].getresponse()
        lines = [stream.readline() for _ in range(30)]
        links[1].request("GET", "/health")
        assert all(lines) and links[1].getresponse().status == 200
        free.set()
        for link in links:
            link.close()


LETTER_LOGITS = {"a": 3.0, "b": 2.2, "c": 0.1}


@pytest.fixture
def letters_client(tokenizer):
    """A client of a model that gives the same logits, `LETTER_LOGITS`, after any text."""
    scores = np.full(32768, -30.0)
    for letter, logit in LETTER_LOGITS.items():
        scores[tokenizer.vocabulary[f"▁{letter}"]] = logit
    with serving(Scripted(lambda _: scores, vocab=32768), tokenizer, parallel=4) as client:
        yield client


def complete(client, **options):
    return client.completions.create(model="", prompt="a a", max_tokens=5, **options).choices


def test_penalties_count_only_the_tokens_of_the_reply(letters_client):
    assert complete(letters_client)[0].text == " a a a a a"
    assert complete(letters_client, presence_penalty=1)[0].text == " a b a a a"
    assert complete(letters_client, frequency_penalty=1)[0].text == " a b a b a"


def test_a_logit_bias_is_added_to_the_logits(letters_client, tokenizer):
    bias = {tokenizer.vocabulary["▁a"]: -100, tokenizer.vocabulary["▁c"]: 3}
    assert complete(letters_client, logit_bias=bias)[0].text == " c c c c c"


def test_several_choices_use_consecutive_seeds(letters_client):
    several = complete(letters_client, n=3, temperature=2, seed=4)
    singly = [complete(letters_client, temperature=2, seed=seed)[0] for seed in (4, 5, 6)]
    assert [choice.text for choice in several] == [choice.text for choice in singly]


def test_logprobs_have_openai_s_format_on_both_routes(letters_client):
    logits = np.array(list(LETTER_LOGITS.values()))
    expected = (logits - np.logaddexp.reduce(logits))[:2]
    old = complete(letters_client, logprobs=2)[0].logprobs
    assert old.top_logprobs == [pytest.approx({" a": expected[0], " b": expected[1]})] * 5
    assert old.text_offset == [3, 5, 7, 9, 11]
    reply = chat(letters_client, logprobs=True, top_logprobs=2, max_tokens=3)
    new = reply.choices[0].logprobs.content
    assert [(x.token, x.bytes) for x in new] == [(" a", [32, 97])] * 3
    assert [x.logprob for x in new[2].top_logprobs] == pytest.approx(expected)


@pytest.mark.slow
def test_a_suffix_is_laid_out_as_the_model_s_family_does_or_refused(tmp_path):
    (tmp_path / "qwen").mkdir()
    marks = [f"<|fim_{part}|>" for part in ("prefix", "suffix", "middle")]
    qwen = templated(tmp_path / "qwen", CHATML, [*CHATML_MARKS, *marks])
    ids, ends = encode_infill(qwen, "a <|fim_middle|>", "b")
    assert [i for i in ids if i >= 32000] == [32002, 32003, 32004] and marks[0] in ends
    for path in (V7, write_tekken(tmp_path, "v3")):
        request = FIMRequest(prompt="def f(", suffix="):\n    pass")
        expected = MistralTokenizer.from_file(str(path)).encode_fim(request).tokens
        ours = Tokenizer(V7 if path == V7 else tmp_path)
        assert encode_infill(ours, request.prompt, request.suffix)[0] == expected
    with (
        serving(replying(old := Tokenizer(V1), "a"), old) as client,
        pytest.raises(openai.BadRequestError, match="suffix: this model has no tokens"),
    ):
        client.completions.create(model="", prompt="a", suffix="b")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["v1", "v3", "v7", "v13", "lenient", "strict", "no tools"])
def test_messages_in_any_order_keep_their_words_and_their_prefix(tmp_path, layout):
    """Explore conversations with roles in any order, empty messages and unanswered tool calls."""
    if layout == "v13":
        tokenizer = Tokenizer(write_tekken(tmp_path, layout).parent)
    elif layout.startswith("v"):
        tokenizer = Tokenizer(Path({"v1": V1, "v3": V3, "v7": V7}[layout]))
    else:
        template = STRICT * (layout != "lenient") + CHATML
        tokenizer = templated(
            tmp_path, template.replace("tool_call>", "x>" if layout == "no tools" else "tool_call>")
        )
    planner = Planner(Scripted(len, vocab=40000), tokenizer, Query())
    rng = random.Random(layout)

    def prompt(messages):
        ids = planner.plan(
            read_body(ChatBody, json.dumps({"messages": messages}))
        ).request.prompt_ids
        return b"".join(map(tokenizer.spelling, ids)).decode()

    for _ in range(40):
        messages, words = [], []
        for i in range(rng.randint(1, 7)):
            role = rng.choice(["system", "user", "user", "assistant", "assistant", "tool"])
            said = [f"word{i}{letter}" for letter in "ab"[: rng.randrange(3)]]
            messages.append({"role": role, "content": [{"type": "text", "text": w} for w in said]})
            if role == "assistant" and rng.random() < 0.3:
                messages[-1]["tool_calls"] = [{"id": "abcdefghi", "function": {"name": "f"}}]
            words += said
        text = prompt(messages)
        assert all(text.count(word) == 1 for word in words) and "aword" not in text, messages
        assert "bword" not in text, messages
        # Mistral's v3 moves the first system prompt to the last turn, so there the prefix changes.
        if (
            words
            and any(m["role"] != "system" for m in messages)
            and not (layout == "v3" and messages[0]["role"] == "system")
        ):
            longer = prompt(
                [*messages, {"role": rng.choice(["user", "system"]), "content": "more"}]
            )
            end = max(text.index(word) for word in words)
            assert longer[:end] == text[:end] or messages[-1]["role"] == "assistant", messages


def test_v15_has_its_settings_block_and_an_unknown_version_is_refused(tmp_path):
    path = write_tekken(tmp_path, "v15")
    tekken = json.loads(path.read_text())
    for token, name in zip(
        tekken["special_tokens"][50:], ("[MODEL_SETTINGS]", "[/MODEL_SETTINGS]"), strict=False
    ):
        token["token_str"] = name
    effort = {"type": "enum", "accepts_none": True, "default": "high", "values": ["none", "high"]}
    edit_json(path, **tekken, model_settings_builder={"reasoning_effort": effort})
    ours, reference = Tokenizer(tmp_path), MistralTokenizer.from_file(str(path))
    said = [
        {"role": "system", "content": "S"},
        *HELLO,
        {"role": "assistant", "content": "Hi"},
        *HELLO,
    ]
    tools = [{"type": "function", "function": TOOL | {"parameters": CITY}}]
    for options in ({}, {"reasoning_effort": "none"}):
        request = ChatCompletionRequest(messages=said, tools=tools, **options)
        expected = reference.encode_chat_completion(request).tokens
        assert ours.encode_chat(said, tools=tools, options=options) == expected and 50 in expected
    write_tekken(tmp_path, "v99")
    with pytest.raises(InputError, match="v99"):
        Tokenizer(tmp_path)


def test_a_long_repetitive_prediction_is_counted():
    table = [token for i in range(400) for token in (i % 13, 20, 0, 20, 0, 21)]
    assert answers._in_common(table, [30, 31, *table[:1000], 32, *table[1006:]]) == len(table) - 6
