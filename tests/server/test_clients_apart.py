"""One client cannot stall or read another."""

import json
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import openai
import pytest

from fakes import Scripted, engine_for, run_alone
from folders import ROOT
from prompt_lookup import Grammar, InputError
from prompt_lookup.engine.request import Request
from prompt_lookup.server import answer, planner, raw_body
from servers import HELLO, replying, serving


def post(client, route, body):
    connection = HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)
    connection.request(
        "POST", f"/v1/{route}", json.dumps(body), {"Content-Type": "application/json"}
    )
    response = connection.getresponse()
    return response.status, json.load(response)


def test_a_schema_that_would_take_long_is_refused_before_it_is_compiled(tokenizer, monkeypatch):
    monkeypatch.setattr("prompt_lookup.chat.grammars.grammar.compile_grammar", None)
    patterns = {"patternProperties": {f"^k{i}$": {} for i in range(60)}}
    twice = {"properties": {name: json.loads(json.dumps(patterns)) for name in "ab"}}
    for schema in (twice, {"enum": list(range(60_000))}):
        with pytest.raises(InputError, match="over"):
            Grammar(tokenizer, schema)


def test_slow_schemas_delay_no_plain_request(tokenizer, monkeypatch):
    began, may_end, usual = threading.Semaphore(0), threading.Event(), planner.Planner.add_grammar

    def slowly(*args):
        began.release()
        may_end.wait(60)
        usual(*args)

    monkeypatch.setattr(planner.Planner, "add_grammar", slowly)
    held = {"messages": HELLO, "json_schema": {"type": "object"}}
    with serving(replying(tokenizer, "{}"), tokenizer) as client, ThreadPoolExecutor() as pool:
        slow = [pool.submit(post, client, "chat/completions", held) for _ in range(3)]
        assert began.acquire(timeout=60) and began.acquire(timeout=60)
        assert post(client, "chat/completions", {"messages": HELLO})[0] == 200
        assert not any(each.done() for each in slow)
        may_end.set()
        assert [each.result()[0] for each in slow] == [200] * 3


def test_a_body_of_very_many_parts_is_refused_before_it_is_parsed(tokenizer, monkeypatch):
    with serving(replying(tokenizer, "Hi", max_position_embeddings=8192), tokenizer) as client:
        picture = {"type": "image_url", "image_url": {"url": '{[,\\"' * 300_000}}
        turns = [{"role": "user", "content": [picture]}, {"role": "assistant"}, *HELLO]
        assert post(client, "chat/completions", {"messages": turns})[0] == 200
        monkeypatch.setattr("prompt_lookup.server.bodies.ChatBody.model_validate_json", None)
        status, said = post(client, "chat/completions", {"messages": HELLO * 101_000})
        assert (status, said["error"]["code"]) == (400, "context_length_exceeded")
        assert post(client, "messages", {"messages": HELLO, "more": [[]] * 101_000})[0] == 413


def test_a_repetitive_prediction_is_counted_rightly():
    assert answer._in_common([0, 1] * 5000, [0] * 4000) == 0
    assert answer._in_common([0] * 5000, [0] * 4000) == 4000


def test_half_a_character_becomes_a_replacement_and_all_else_stays():
    """Explore JSON strings that mix lone surrogates, surrogate pairs and escaped backslashes."""
    draw = random.Random(0)
    for _ in range(2000):
        text = "".join(draw.choices(["\ud83d", "\ude42", "\\", "ud83d", "🙂", '"', "é"], k=6))
        body = json.dumps(text).encode()
        wanted = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        assert json.loads(raw_body.with_whole_characters(body)) == wanted


def test_half_a_character_ends_no_conversation(tokenizer):
    turns = [{"role": "user", "content": "done \ud83d"}, {"role": "assistant", "content": "\ude42"}]
    with serving(replying(tokenizer, "Hi"), tokenizer) as client:
        for route in ("chat/completions", "messages", "responses", "messages/count_tokens"):
            body = {"input" if route == "responses" else "messages": turns + HELLO}
            assert post(client, route, body)[0] == 200


@pytest.mark.parametrize("is_keystroke", [False, True])
@pytest.mark.parametrize("known", [20, 100, 190, 205], ids=lambda n: f"{n} known")
def test_what_is_reused_never_shows_whether_one_more_token_was_right(
    tokenizer, known, is_keystroke
):
    prompt, model = list(range(100, 300)), Scripted(lambda seen: seen[-1] + 1, vocab=1000)
    secret = prompt + list(range(300, 320))  # with its reply

    def reused(guess):
        engine = engine_for(model, tokenizer)
        run_alone(engine, Request(prompt, 20, is_keystroke=is_keystroke))
        probes = [secret[:known] + guess, secret]  # the second would see what the first has evicted
        requests = [Request(probe, 1, is_keystroke=is_keystroke) for probe in probes]
        return [run_alone(engine, request)[0].cached_tokens for request in requests]

    right = secret[known]
    assert reused([right, 7]) == reused([8, 7])
    assert reused([right, 7])[0] == (200 if known > 200 else known // 64 * 64)


@pytest.mark.slow
@pytest.mark.parametrize("closes", [True, False])
def test_the_server_answers_though_nobody_reads_its_log(mistral, closes):
    command = [sys.executable, ROOT / "main.py", "--model", mistral, "--serve", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("Serving")).split()[-1]
            if closes:
                server.stderr.close()
            address = openai.OpenAI(base_url=url, api_key="-").base_url
            connection = HTTPConnection(address.host, address.port, timeout=30)
            for _ in range(3 if closes else 2000):
                connection.request("GET", "/v1/models/" + "m" * 69)
                assert (response := connection.getresponse()).status == 200 and response.read()
            server.terminate()
            assert server.wait(30) == 143
        finally:
            server.kill()
