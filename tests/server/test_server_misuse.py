"""The server under load and misuse."""

import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, nullcontext, suppress
from http.client import HTTPConnection

import openai
import pytest

from fakes import Scripted
from folders import ROOT
from prompt_lookup import Drafter, Sampler
from prompt_lookup.cli.command import on_idle
from prompt_lookup.decoder import Generation
from prompt_lookup.engine.engine import Engine
from prompt_lookup.engine.prefix_cache import PrefixCache
from prompt_lookup.server import app
from servers import HELLO, chat, replying, serving

JSON = {"Content-Type": "application/json"}
BODY = json.dumps({"messages": HELLO})


def send(client, body=BODY, headers=JSON, method="POST", path="/v1/chat/completions"):
    connection = HTTPConnection(client.base_url.host, client.base_url.port, timeout=30)
    connection.request(method, path, body, headers)
    return connection


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(scope="module")
def client(tokenizer):
    with serving(replying(tokenizer, "ok", max_position_embeddings=500), tokenizer) as client:
        yield client


@pytest.mark.parametrize(
    "status, changes",
    [
        (400, {"body": "{"}),
        (400, {"body": "[]"}),
        (400, {"body": b"\xff"}),
        (400, {"body": BODY[:-1] + ', "x": ' + "[" * 40_000 + "]" * 40_000 + "}"}),
        (400, {"body": BODY[:-1] + ', "temperature": NaN}'}),
        (400, {"body": '{"prompt": [99999]}', "path": "/v1/completions"}),
        (400, {"body": '{"prompt": ["a", "b"]}', "path": "/v1/completions"}),
        (403, {"headers": JSON | {"Host": "rebound.test:8080"}}),
        (404, {"path": "/v1/embeddings"}),
        (405, {"method": "OPTIONS", "headers": {"Origin": "http://page.test"}}),
        (413, {"headers": JSON | {"Content-Length": str(32 * 2**20 + 1)}}),
        (413, {"body": iter([b" " * (32 * 2**20 + 1)])}),
        (415, {"headers": {"Content-Type": "text/plain"}}),
    ],
    ids=lambda value: str(value)[:40].partition(" at 0x")[0],
)
def test_a_bad_request_gets_an_error_in_openai_s_shape(client, status, changes):
    with closing(send(client, **changes)) as connection:
        response = connection.getresponse()
        assert response.status == status and not response.getheader("Access-Control-Allow-Origin")
        assert set(json.load(response)["error"]) == {"message", "type", "param", "code"}
    assert chat(client).choices[0].message.content == "ok"


@pytest.mark.parametrize("words", [500, 700_000])
def test_a_prompt_past_the_context_is_refused(client, words):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(client, [{"role": "user", "content": "word " * words}])
    assert refusal.value.code == "context_length_exceeded"


def test_a_key_is_needed_once_it_is_set(tokenizer):
    with serving(replying(tokenizer, "ok"), tokenizer, api_key="secret") as client:
        assert chat(client).choices[0].message.content == "ok"
        for wrong in ("secre", "secrets", "x"):
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key=wrong).models.list()


def test_an_open_address_without_a_key_and_a_taken_port_are_refused(refused, monkeypatch):
    monkeypatch.delenv("PROMPT_LOOKUP_API_KEY", raising=False)
    assert "--api-key" in refused("main", "--serve", "--model", "./absent", "--host", "0.0.0.0")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = "--serve", "--model", "./absent", "--port", taken.getsockname()[1]
        assert "cannot listen" in refused("main", *flags)


@pytest.fixture
def gated(tokenizer, monkeypatch):
    """A server whose model waits for permission before each pass, and its submitted jobs."""
    gate, jobs, submit = threading.Semaphore(0), [], Engine.enqueue
    monkeypatch.setattr(Engine, "enqueue", lambda e, job: jobs.append(submit(e, job)) or job)

    class Gated(Scripted):
        begun, prefill_step = 0, 2

        def __call__(self, *args, **options):
            self.begun += 1
            assert gate.acquire(timeout=30)
            return super().__call__(*args, **options)

    with serving(model := Gated(lambda seen: 1000 + len(seen), vocab=32768), tokenizer) as client:
        yield client, model, gate, jobs
        gate.release(10**4)


def test_a_full_queue_says_to_retry_and_a_client_that_leaves_makes_room(gated):
    client, model, gate, jobs = gated
    connections = [send(client)]
    eventually(lambda: model.begun)
    connections += [send(client) for _ in range(app.MOST_WAITING)]
    eventually(lambda: len(jobs) == len(connections))
    with pytest.raises(openai.RateLimitError) as refusal:
        chat(client)
    assert refusal.value.response.headers["Retry-After"] and client.models.list().data
    for connection in connections:
        connection.close()
    eventually(lambda: all(job.cancelled for job in jobs))
    gate.release(100)
    client.completions.create(model="any", prompt=[7], max_tokens=1)
    assert model.begun == 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("passes", [0, 5], ids=["in its prompt", "in its reply"])
def test_a_client_that_leaves_frees_the_worker_within_a_pass(gated, stream, passes):
    client, model, gate, jobs = gated
    connection = send(client, json.dumps({"messages": HELLO, "stream": stream}))
    for _ in range(passes):
        gate.release()
    eventually(lambda: model.begun == passes + 1 and jobs)
    connection.close()
    eventually(lambda: jobs[0].cancelled)
    gate.release(100)
    client.completions.create(model="any", prompt=[7], max_tokens=1)
    assert model.begun == passes + 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_request_does_not_harm_the_next(tokenizer, stream):
    model = replying(tokenizer, "one two three")
    with serving(model, tokenizer) as client:
        rule, model.rule = model.rule, lambda seen: rule(seen) if len(seen) < 6 else 1 / 0
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            list(client.chat.completions.create(model="any", messages=HELLO, stream=stream))
        model.rule = rule
        assert chat(client).choices[0].message.content == "one two three"


def test_the_caches_stay_within_their_limit():
    model, caches = Scripted(lambda _: 1, vocab=200), PrefixCache(limit=250)
    for i in range(100):
        cache, _ = caches.take(model, prompt := [i] * (1 + i * 7 % 90))
        reply = Generation(model, cache, prompt, 2, Drafter(), Sampler())
        list(reply.run())
        caches.put_back(reply, None)
        assert 0 < caches.nbytes <= 250


@pytest.mark.slow
@pytest.mark.usefixtures("signals")
def test_the_command_serves_logs_no_prompt_and_ends_on_ctrl_c(mistral, ask):
    command = [sys.executable, ROOT / "main.py", "--serve", "--port", "0", "--model", mistral]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127.0.0.1:\d+/v1", process.stderr.readline())[0]
            assert process.stderr.readline().startswith(f"curl {url}/chat/completions")
            client = openai.OpenAI(base_url=url, api_key="-", max_retries=0)
            text = chat(client, max_tokens=12).choices[0].message.content
            assert text == ask("--prompt", "Hello")["text"]
            asked = {"model": "any", "messages": HELLO, "temperature": 2, "seed": 0}
            next(stream := client.chat.completions.create(**asked, stream=True))
            process.send_signal(signal.SIGINT)
            with pytest.raises(openai.APIError, match="stopping"):
                list(stream)
            assert process.wait(30) == 130
            lines = process.stderr.read().splitlines()
            assert all(line.startswith("POST /v1/chat/completions ") for line in lines)
            assert len(lines) >= 2 and "Hello" not in str(lines)
        finally:
            process.kill()


@pytest.mark.usefixtures("signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_server_though_a_library_swallows_exceptions(
    command, say, monkeypatch, number
):
    def careless():  # as NumPy is while it imports its random numbers
        assert not sent, "the server went on"
        sent.append(number)
        with suppress(BaseException):
            signal.raise_signal(number)

    sent = []
    say("Hi")
    monkeypatch.setattr("prompt_lookup.cli.serve.never_waiting_for_stderr", nullcontext)
    on_idle.append(careless)
    assert command("main", "--serve", "--port", 0).code == 128 + number
