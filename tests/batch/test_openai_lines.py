"""A body that the server answers gets the same answer in a batch."""

import asyncio
import json
import re
import subprocess
import sys

import httpx2 as httpx
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

import prompt_lookup as pl
from dialects import DIALECTS, Actor, tokenizer_for
from folders import ROOT
from servers import HELLO, serving

pytestmark = pytest.mark.usefixtures("no_prior")
CHAT = "/v1/chat/completions"
RING = {"name": "ring", "parameters": {"type": "object", "properties": {}}}


def line(body, url=CHAT):
    return {"custom_id": "a", "method": "POST", "url": url, "body": {"model": "tiny", **body}}


def steady(body):
    """Remove the fields that differ from one answer to the next."""
    return re.sub(r'[0-9a-f]{32}|"(created(_at)?|cache\w+)": \d+', "", json.dumps(body))


def assert_same(model, tokenizer, cases):
    lines = [line(body, url) for url, body, _ in cases]
    results = list(pl.generate_many(model, tokenizer, lines, 1, pl.Drafter, seed=0, max_tokens=200))
    with serving(model, tokenizer) as client:
        for asked, result, (_, _, kind) in zip(lines, results, cases, strict=True):
            url = str(client.base_url.join(asked["url"]))
            served = httpx.post(url, json=asked["body"], trust_env=False, verify=False)
            assert steady(result["response"]["body"]) == steady(served.json())
            assert result["response"]["status_code"] == served.status_code
            assert (result["error"] is None) == served.is_success and result["id"]
            if kind:
                kind.model_validate(result["response"]["body"])
    return results


@pytest.mark.slow
def test_each_route_answers_and_refuses_as_the_server_does(mistral):
    scored = {"max_tokens": 4, "temperature": 1, "n": 2, "logprobs": True, "top_logprobs": 3}
    cases = [
        (CHAT, {"messages": HELLO, **scored}, ChatCompletion),
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 4, "logprobs": 2}, Completion),
        ("/v1/responses", {"input": "Hi", "instructions": "S", "max_output_tokens": 4}, Response),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 4}, None),
        (CHAT, {"messages": HELLO, "echo": True}, None),
        (CHAT, {"messages": [{"role": "user", "content": "a " * 5000}]}, None),
    ]
    results = assert_same(*pl.load(mistral), cases)
    assert [x["response"]["status_code"] for x in results] == [200] * 4 + [400] * 2
    assert results[-1]["error"]["code"] == "context_length_exceeded"


def test_tools_and_thoughts_work_and_in_a_notebook_s_loop_too(tmp_path):
    dialect = DIALECTS["qwen-xml"]
    tokenizer = tokenizer_for(dialect, tmp_path)
    actor = Actor(tokenizer, dialect.thought.format("Hm.") + dialect.call("ring", {}))
    body = {"messages": HELLO, "tools": [{"type": "function", "function": RING}]}

    async def cell():
        return assert_same(
            actor, tokenizer, [(CHAT, body | {"reasoning_effort": "high"}, ChatCompletion)]
        )

    (choice,) = asyncio.run(cell())[0]["response"]["body"]["choices"]
    assert choice["message"]["tool_calls"][0]["function"]["name"] == "ring"
    assert choice["message"]["reasoning_content"] == "Hm." and actor.prompt.startswith("xhigh")


@pytest.mark.parametrize(
    "defaults",
    [
        {"system": "Be brief."},
        {"prefill_response": "It is"},
        {"stop": "ur"},
        {"json_schema": {"enum": ["no"]}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 1}}}},
        {"max_completion_tokens": 2},
    ],
)
def test_the_batch_s_defaults_hold_for_such_a_line_too(defaults, tmp_path):
    tokenizer = tokenizer_for(DIALECTS["smollm3"], tmp_path)
    lines = [{"messages": HELLO}, line({"messages": HELLO})]
    ours, theirs = pl.generate_many(
        Actor(tokenizer, "Four."), tokenizer, lines, 1, pl.Drafter, **defaults
    )
    assert (theirs["prompt_ids"], theirs["text"]) == (ours["prompt_ids"], ours["text"])
    assert theirs["response"]["body"]["choices"][0]["message"]["content"] == ours["answer"]


def test_a_format_of_text_does_not_drop_the_batch_s_schema(tmp_path):
    tokenizer = tokenizer_for(DIALECTS["smollm3"], tmp_path)
    body = {"messages": HELLO, "response_format": {"type": "text"}}
    results = pl.generate_many(
        Actor(tokenizer, "Four."), tokenizer, [body, line(body)], json_schema={"enum": ["no"]}
    )
    assert [result["text"] for result in results] == ['"no"', '"no"']


def test_a_bad_schema_gets_the_server_s_refusal_though_the_batch_has_one(tmp_path):
    tokenizer = tokenizer_for(DIALECTS["smollm3"], tmp_path)
    lines = [line({"messages": HELLO, "json_schema": "{oops"})]
    (result,) = pl.generate_many(Actor(tokenizer, "Four."), tokenizer, lines, json_schema={})
    assert result["response"]["status_code"] == 400
    assert result["response"]["body"]["error"]["param"] == "response_format"


def test_a_null_error_is_a_success_and_a_real_one_is_tried_again(command, mistral, tmp_path):
    lines = [line({"messages": HELLO}), line({"input": "a"}, "/v1/embeddings")]
    flags = "--model", mistral, "--batch", "-", "-m", 2, "--output", (path := tmp_path / "out")

    def run():
        done = command("main", *flags, stdin="\n".join(map(json.dumps, lines)).encode())
        return done.code, sorted(map(json.loads, path.open()), key=lambda result: result["line"])

    code, (good, bad) = run()
    assert code == 1 and "/v1/responses" in bad["error"]["message"] and not bad["response"]
    lines[1] = lines[0]
    code, (kept, repaired) = run()
    assert (code, kept, repaired["error"]) == (0, good, None)


@pytest.mark.slow
def test_only_openai_s_lines_need_the_server_s_extra(mistral):
    code = "import sys; sys.modules.update(dict.fromkeys(['pydantic', 'starlette', 'uvicorn']));"
    command = [sys.executable, "-c", f"{code} import main; main.main()", "--model", mistral]
    lines = "\n".join(map(json.dumps, [{"prompt": "Hi"}, line({"messages": HELLO})]))
    done = subprocess.run(
        [*command, "--batch", "-", "-m", "2"], cwd=ROOT, input=lines, text=True, capture_output=True
    )
    ours, theirs = map(json.loads, done.stdout.splitlines())
    assert len(ours["tokens"]) == 2 and 'extra "server"' in theirs["error"]["message"]
