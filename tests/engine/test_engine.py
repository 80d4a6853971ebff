"""The engine schedules fairly, stays within its limits, and reports every failure."""

import json
import logging
import subprocess
import sys
import time

import openai
import pytest

from fakes import Scripted, Watched, engine_for, finish, run_alone, tiny
from prompt_lookup import AutoDrafter, Drafter, NgramDrafter, PromptLookup, generate_many
from prompt_lookup.core.runner import Runner, Traits
from prompt_lookup.drafters.factory import DrafterFactory
from prompt_lookup.engine.engine import Engine
from prompt_lookup.engine.prefix_cache import PrefixCache
from prompt_lookup.engine.request import Request
from prompt_lookup.runners.caches import PortableKVCache
from servers import HELLO, serving


def test_a_stream_of_short_requests_does_not_starve_a_long_prompt(tokenizer):
    model = Scripted(lambda seen: 1, vocab=1000)
    model.prefill_step, overtook = 10, 0
    engine = engine_for(model, tokenizer)
    long = engine.submit(Request([5] * 80, 1))
    while not long.is_over and overtook < 100:
        while len(engine.replies) < 4:
            engine.submit(Request([100 + overtook], 1))
            overtook += 1
        engine.step()
    assert 3 < overtook < 15


@pytest.mark.slow
def test_requests_that_share_a_prefix_with_a_long_one_stay_within_the_bound(tokenizer):
    model, system = tiny(), [i % 20 for i in range(300)]
    model.cache_type, bound = PortableKVCache, 2_000_000  # the long one takes 1.2 MB
    engine = engine_for(model, tokenizer, cache_bytes=bound)
    long = engine.submit(Request(system + [21] * 1700, 50))
    while not long.picks:
        engine.step()
    short = [engine.submit(Request([*system, 22, i], 5)) for i in range(3)]
    while engine.replies:
        engine.step()
        assert sum(run.generation.cache.nbytes for run in engine._running) <= bound
    assert all(reply.cached_tokens >= 256 for reply in short[:2])


@pytest.mark.parametrize("kind", [AutoDrafter, NgramDrafter, PromptLookup])
def test_sources_are_indexed_once_and_a_prediction_reaches_no_other_request(tokenizer, kind):
    drafters = DrafterFactory(kind, {"n_draft": 3}, sources=[list(range(10, 30))])
    assert drafters.new().sources is drafters.new().sources

    def accepted(first, prediction=()):
        engine = Engine(Scripted(lambda seen: seen[-1] + 1), tokenizer, drafters, 1, PrefixCache(0))
        return run_alone(engine, Request([first], 13, prediction=prediction))[0].accepted

    predicted = list(range(50, 70))
    assert accepted(10, predicted) > 6 and accepted(50, predicted) > 6
    assert accepted(10) > 6 and accepted(50) == 0


@pytest.mark.parametrize("field", ["prompt", "system", "content", "arguments"])
def test_an_oversized_text_is_refused_before_it_is_encoded(tokenizer, field):
    text = "A line of a long log.\n" * 100_000
    call = {"function": {"name": "f", "arguments": {"x": text}}}
    line = {
        "prompt": {"prompt": text},
        "system": {"prompt": "Hi", "system": text},
        "content": {"messages": [{"role": "user", "content": text}]},
        "arguments": {"messages": [*HELLO, {"role": "assistant", "tool_calls": [call]}]},
    }[field]
    (result,) = generate_many(
        Scripted(len, vocab=32768, context=8192), tokenizer, [line], 1, Drafter
    )
    assert "has over 1" in result["error"] or "has over 2" in result["error"]


def test_shared_passes_that_fail_are_noted_once_and_cost_no_reply(tokenizer, caplog):
    class NoRoomForTwo(Watched):
        def __call__(self, tokens, cache, *rest, **named):
            if hasattr(cache, "caches"):
                raise RuntimeError("cannot allocate")
            return super().__call__(tokens, cache, *rest, **named)

    engine = engine_for(NoRoomForTwo(tiny()), tokenizer)
    replies = [engine.submit(Request([i], 10)) for i in range(3)]
    finish(engine)
    assert [len(reply.tokens) for reply in replies] == [10] * 3
    assert [(r.levelno, "cannot allocate" in r.message) for r in caplog.records] == [
        (logging.WARNING, True)
    ]


@pytest.mark.parametrize("stop, ahead", [((), 1), (["never"], 0)])
def test_a_device_has_its_next_pass_before_the_caller_gets_a_piece(tokenizer, stop, ahead):
    model = Watched(tiny())
    engine = engine_for(Runner(model, Traits(is_async=True)), tokenizer)
    seen = []
    engine.submit(Request([1], 6, stop=stop), on_piece=lambda _: seen.append(len(model.rows)))
    finish(engine)
    assert seen[1:5] == [n + ahead for n in range(2, 6)] and len(model.rows) == 6


@pytest.mark.slow
@pytest.mark.parametrize("route", ["responses", "messages"])
@pytest.mark.parametrize(
    "field",
    [{"repetition_penalty": 50}, {"min_p": 0.99}, {"stop": ["e"]}, {"logit_bias": {"5000": 100}}],
    ids=lambda field: next(iter(field)),
)
def test_no_route_drops_a_field_in_silence(tokenizer, route, field):
    words = [tokenizer.vocabulary[word] for word in ("▁red", "▁green", "▁blue")]
    logits = [-50.0] * 32768
    logits[words[0]], logits[words[1]], logits[words[2]] = 5, 4.5, 4
    with serving(Scripted(lambda _: logits, [2], 32768), tokenizer, max_tokens=12) as client:

        def ask(route, **more):
            said = {"input" if route == "responses" else "messages": HELLO}
            body = said | {"temperature": 1, "seed": 1} | more
            return client.post(route, body=body, cast_to=object)

        wanted = ask("chat/completions", **field)["choices"][0]["message"]["content"]
        assert f": {json.dumps(wanted)}" in json.dumps(ask(route, **field))
        assert f": {json.dumps(wanted)}" not in json.dumps(ask(route))
        for unsupported in ({"n": 2}, {"min_tokens": 5}):
            with pytest.raises(openai.BadRequestError, match=next(iter(unsupported))):
                ask(route, **unsupported)


@pytest.mark.parametrize(
    "others, flag",
    [
        ("--drafter none", "--n-draft 0"),
        ("--drafter none", "--ngram-max 2"),
        ("--drafter none", f"--draft-from {__file__}"),
        ("--drafter lookup", "--no-prior"),
        ("", "--cache-memory 0"),
        ("", "--prompt-cache-size 0"),
        ("", "--port 0"),
        ("", "--logprobs 0"),
    ],
    ids=lambda text: text.split()[0] if text else "",
)
def test_a_flag_with_no_effect_is_noted_or_refused(command, say, others, flag):
    say("Hello")
    flag, *value = flag.split(" ", 1)
    assert flag in command("main", "--prompt", "Hi", *others.split(), flag, *value).err


def test_a_prompt_cache_that_cannot_be_written_is_noted(command, mistral, tmp_path, monkeypatch):
    def slowly_full(*_):
        time.sleep(0.3)
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("prompt_lookup.engine.prompt_store.write_atomically", slowly_full)
    flags = "--model", mistral, "--prompt", "word " * 300, "-m", 1, "--prompt-cache", tmp_path
    assert "could not be written (No space" in command("main", *flags).err


@pytest.mark.slow
def test_a_server_that_is_never_idle_saves_its_memory(mistral, tmp_path):
    code = "import main, prompt_lookup.cli.remembering as r; r._PAUSE = 0.2; main.main()"
    flags = "--model", mistral, "--serve", "--port", "0", "--remember", tmp_path / "memory"
    with subprocess.Popen([sys.executable, "-c", code, *flags], stderr=subprocess.PIPE) as server:
        try:
            url = server.stderr.readline().split()[-1].decode()
            client = openai.OpenAI(base_url=url, api_key="-")
            endless = {"prompt": "a", "max_tokens": 2000, "logit_bias": {"2": -100}, "n": 16}
            chunks = client.completions.create(model="", stream=True, **endless)
            assert any((tmp_path / "memory").exists() for _ in chunks)
        finally:
            server.kill()
