"""Replies that share passes are the replies that they would be alone."""

import json
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count, islice

import numpy as np
import pytest

from fakes import BACKENDS, Guessing, Scripted, Watched, engine_for, finish, generate, tiny
from folders import ROOT
from prompt_lookup import (
    AutoDrafter,
    Budget,
    Drafter,
    Grammar,
    InputError,
    NgramDrafter,
    PromptLookup,
    PromptLookupDecoder,
    Sampler,
    generate_many,
    load,
)
from prompt_lookup.engine.request import Request
from servers import HELLO, serving


class Failing(Sampler):
    def __call__(self, logits, history):
        if len(history) % 7 == 0:
            raise ZeroDivisionError
        return super().__call__(logits, history)


def alone(model, order):
    """Decode the request alone and without drafts, and return each step."""
    decoder = PromptLookupDecoder(model, Drafter(), order.sampler, order.grammar)
    return list(decoder.steps(order.prompt_ids, order.max_tokens))


def tokens_of(pieces):
    return [token for piece in pieces for token in piece.tokens]


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seed", range(2))
def test_replies_that_join_fail_and_are_cancelled_leave_the_others_alone(tokenizer, backend, seed):
    """Explore batches whose replies start, fail or are cancelled at random times.

    The replies mix drafters, samplers, grammars and shared prefixes, under a random memory limit.
    """
    rng = random.Random(seed)
    with_grammar = seed == 0  # it needs the whole vocabulary, which is slow
    model = tiny(backend, rng.choice([None, 9]), 32768 if with_grammar else 30)
    model.prefill_step, model.eos_ids = 16, frozenset([2])
    grammar = Grammar(tokenizer, {"type": "array", "items": {"type": "integer"}})
    drafters = [
        AutoDrafter,
        AutoDrafter,
        lambda: AutoDrafter(5),
        PromptLookup,
        NgramDrafter,
        Drafter,
    ]
    drafters.append(lambda: Guessing(lambda text: [1 // (len(text) % 11)]))  # it fails at times
    batch = engine_for(
        model, tokenizer, lambda: rng.choice(drafters)(), 5, rng.choice([10**9, 600_000])
    )

    opening, jobs, shared = rng.choices(range(3, 30), k=40), [], 0
    for _ in range(8 if with_grammar else 20):
        prompt = opening[: rng.choice([0, 5, 40])] + rng.choices(range(3, 30), k=rng.randint(1, 30))
        kind = rng.choice([Sampler] * 5 + [Failing])
        sampler = kind(rng.choice([0, 1.0]), top_k=rng.choice([0, 5]), seed=rng.randrange(99))
        rules = rng.choice([None, grammar]) if with_grammar else None
        order, sent = Request(prompt, rng.randint(1, 25), sampler, (), rules), []
        while batch.n_queued or rng.random() < 0.3:
            batch.step()
        jobs.append((batch.submit(order, on_piece=sent.append), sent))
        if rng.random() < 0.15:
            batch.cancel(rng.choice(batch.replies))
    finish(batch)

    for job, sent in jobs:
        pieces = [piece for piece in sent if not isinstance(piece, Exception)]
        assert all(isinstance(error, ZeroDivisionError) for error in sent[len(pieces) :])
        assert job.cancelled or len(pieces) < len(sent) or pieces[-1].finish_reason
        steps = [piece.step for piece in pieces if piece.step]
        picks = [token for step in steps for token in step.tokens]
        limit = job.request.max_tokens if pieces and pieces[-1].finish_reason else len(picks)
        plain = alone(model, replace(job.request, max_tokens=limit)) if limit else []
        assert picks == [step.tokens[0] for step in plain]
        if backend == "kernels" and steps:
            logits = np.concatenate([step.logits[step.rows] for step in steps])
            assert np.array_equal(logits, np.concatenate([step.logits for step in plain]))
        shared += sum(step.shared for step in steps)
    assert shared > 10


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_overflow_ends_only_its_own_reply(tokenizer, backend):
    import mlx.core as mx

    model = tiny(vocab=30)
    model.embed_tokens.weight[29] = mx.array(float("nan"))
    if backend == "kernels":
        from prompt_lookup.runners.cpu.leaves import accelerate

        accelerate(model)

    class Reckless(Sampler):
        def __call__(self, logits, text):
            return 29 if len(text) == 8 else 5

    class Careful(Sampler):
        def __call__(self, logits, text):
            return logits[:29].argmax()

    samplers = [Reckless(), Careful()]
    batch, sent = engine_for(model, tokenizer, Drafter, 2, 10**9), ([], [])
    for sampler, each in zip(samplers, sent, strict=True):
        batch.submit(Request([3, 4], 20, sampler), on_piece=each.append)
    finish(batch)
    assert "not finite" in str(sent[0][-1])
    assert tokens_of(sent[1]) == generate(model, [3, 4], 20, None, samplers[1])


def test_a_common_prefix_is_read_once_and_a_long_prompt_stalls_no_stream(tokenizer):
    model, sent = Watched(tiny()), []
    batch = engine_for(model, tokenizer, Drafter, 4, 10**9)
    batch.submit(Request([5], 500), on_piece=sent.append)
    batch.step()
    for last in (1, 2, 3):
        batch.submit(Request([7] * 1000 + [last], 1), on_piece=lambda _: None)
    while len(batch.replies) > 1:
        before = len(sent)
        batch.step()
        assert len(sent) == before + 1
    assert max(model.rows) <= 128 and 1000 < sum(model.rows) < 1150  # 960 are shared


@pytest.mark.slow
def test_drafts_shrink_to_nothing_as_the_load_rises(tokenizer):
    def guesses_per_reply(n):
        model, sent = Watched(tiny(vocab=200)), []

        def clock():  # eight rows are free, and each further one costs as much as all those
            return sum(max(1, rows - 7) for rows in model.rows)

        budget = Budget()
        batch = engine_for(model, tokenizer, lambda: AutoDrafter(budget=budget), n, clock=clock)
        for i in range(n):
            batch.submit(Request([i], 90, Sampler(1.0, top_k=3)), on_piece=sent.append)
        finish(batch)
        late = [p.step for p in sent[len(sent) // 3 : -len(sent) // 4] if p.step]
        return np.mean([len(step.draft.tokens) for step in late])

    assert guesses_per_reply(2) > 1 and guesses_per_reply(8) < 0.2


@pytest.mark.slow
@pytest.mark.parametrize(
    "row_cost, vocab, rests",
    [(1.0, 8, True), (0.0, 200, True), (0.0, 8, False)],
    ids=["rows are expensive", "guesses miss", "rows are free and guesses hit"],
)
def test_drafting_pauses_while_its_time_is_not_repaid(tokenizer, row_cost, vocab, rests):
    model, offers, sent = Watched(tiny(vocab=vocab)), [], []

    class Slow(AutoDrafter):
        def candidates(self, limits):
            offers.append(self)
            return super().candidates(limits)

    def clock():
        return sum(1 + row_cost * rows for rows in model.rows) + 0.02 * len(offers)

    batch, orders = engine_for(model, tokenizer, Slow, 3, clock=clock), []
    for i in range(3):
        orders.append(Request([i], 80, Sampler(1.0, top_k=3)))
        sent.append([])
        batch.submit(orders[-1], on_piece=sent[-1].append)
    finish(batch)
    assert (len(offers) < 0.5 * sum(map(len, sent))) == rests
    for order, pieces in zip(orders, sent, strict=True):
        assert tokens_of(pieces) == [step.tokens[0] for step in alone(model, order)]


def test_a_model_that_cannot_share_a_pass_takes_turns(tokenizer):
    batch, order = engine_for(Scripted(lambda seen: seen[0]), tokenizer, Drafter, 2, 10**9), []
    for first in (5, 6):
        batch.submit(Request([first], 10), on_piece=lambda piece: order.extend(piece.tokens))
    finish(batch)
    assert sorted(order) == [5] * 10 + [6] * 10 and order[4:12] in ([5, 6] * 4, [6, 5] * 4)


def test_a_job_waits_while_the_caches_are_full(tokenizer):
    model = tiny()
    batch = engine_for(model, tokenizer, Drafter, 4, 200_000)  # one cache takes 130,000 bytes
    batch.submit(Request([5], 5), on_piece=lambda _: None)
    batch.step()
    second = batch.submit(Request([6], 5))
    batch.step()
    assert second.is_queued
    finish(batch)
    assert len(second.tokens) == 5


@pytest.mark.slow
def test_the_server_s_clients_get_what_they_would_alone(mistral):
    model, tokenizer = load(mistral)

    def texts(parallel):
        with serving(model, tokenizer, parallel) as client, ThreadPoolExecutor(4) as pool:

            def ask(seed):
                asked = {"messages": HELLO, "seed": seed, "temperature": 1, "max_tokens": 12}
                reply = client.chat.completions.create(model="", n=2, **asked)
                return [choice.message.content for choice in reply.choices]

            return list(pool.map(ask, range(0, 40, 10)))

    assert (together := texts(4)) == texts(1) and len(set(sum(together, []))) == 8


def test_generate_many_keeps_the_order_and_reads_no_further_than_it_must(mistral):
    model, tokenizer = load(mistral)
    numbers = count()
    requests = (
        {"id": i, "prompt": f"Say {i}", "max_tokens": 1 + 9 * (i % 3 == 0)} for i in numbers
    )
    results = list(islice(generate_many(model, tokenizer, requests), 7))
    assert [result["id"] for result in results] == list(range(7)) and next(numbers) < 30
    assert results[3]["tokens"] == generate(model, tokenizer.encode_chat("Say 3"), 10)
    with pytest.raises(InputError, match="no setting 'tmep'"):
        next(generate_many(model, tokenizer, ["a"], tmep=1))


@pytest.fixture
def run_batch(command, mistral, tmp_path):
    def run(data, *flags):
        (path := tmp_path / "requests.jsonl").write_bytes(data)
        done = command("main", "--model", mistral, "--batch", path, "-m", 12, *flags)
        return done, [json.loads(line) for line in done.out.splitlines()]

    return run


@pytest.mark.slow
def test_each_line_gets_what_json_prints_for_it(run_batch, ask):
    lines = [
        {"id": "a", "prompt": "Hi", "temperature": 1, "seed": 4},
        {"id": 2, "messages": [{"role": "user", "content": "é\u2028x"}], "max_tokens": 3},
        {"prompt": "Hi", "raw": True, "id": None, "stop": None},
    ]
    text = "\ufeff" + "\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines)
    done, results = run_batch(text.encode())
    singles = [
        ask("--prompt", "Hi", "--temp", 1, "--seed", 4),
        ask("--prompt", "é\u2028x", "-m", 3),
    ]
    singles.append(ask("--prompt", "Hi", "--raw"))
    assert done.code == 0 and "Requests done: 3" in done.err
    assert [(r["id"], r["line"]) for r in results] == [("a", 1), (2, 3), (None, 5)]
    for result, single in zip(results, singles, strict=True):
        assert set(result) == {"id", "line", *single}
        assert all(result[key] == single[key] for key in ("text", "tokens", "prompt_ids"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "line, cause",
    [
        (b"{", "one line of JSON"),
        (b"[" * 100_000, "one line of JSON"),
        (b'{"id": NaN, "prompt": "a"}', "one line of JSON"),
        (b'"Hi"', "not an object"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
        (b'{"prompt": "\\ud800"}', "whole characters"),
        (b'{"id": 1}', "either"),
        (b'{"prompt": 3}', "use a string"),
        (b'{"messages": [3]}', "role"),
        (b'{"prompt": "a", "temp": "hot"}', "temp cannot be"),
        (b'{"prompt": "a", "max_tokens": 0}', "max_tokens cannot be"),
        (b'{"prompt": "a", "stop": [1]}', "stop is not text"),
        (b'{"prompt": "a", "tmep": 1}', "no setting 'tmep'"),
        (b'{"prompt": "a", "json_schema": {"type": "cat"}}', "schema"),
        (b'{"prompt": "' + b"a " * 5000 + b'"}', "context"),
        (b'{"prompt": "' + b"a" * 5_000_000 + b'"}', "limit of 4 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_gets_an_error_and_the_others_go_on(run_batch, line, cause):
    good = b'{"prompt": "Hi", "max_tokens": 2}'
    done, (before, bad, after) = run_batch(b"\n".join([good, line, good]), "--quiet", "--no-prior")
    assert done.code == 1 and done.err.count("error") == 2 and cause in bad["error"]
    assert before["tokens"] == after["tokens"] and (bad["line"], after["line"]) == (2, 3)


def test_a_missing_or_empty_file_and_clashing_flags_are_refused(refused, mistral, tmp_path):
    assert "cannot read" in refused("main", "--batch", tmp_path / "absent")
    assert "no requests" in refused("main", "--model", mistral, "--batch", "-", stdin=b"\n")
    assert "drop --chat" in refused("main", "--batch", "x", "--chat")


@pytest.mark.slow
@pytest.mark.usefixtures("signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_pipe_is_answered_as_it_comes_and_a_signal_keeps_what_was_finished(mistral, number):
    command = [sys.executable, ROOT / "main.py", "--model", mistral, "--batch", "-", "--quiet"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        lines = [{"id": i, "prompt": "Hi", "max_tokens": n} for i, n in enumerate([50, 2000, 1])]
        process.stdin.write("".join(json.dumps(line) + "\n" for line in lines).encode())
        process.stdin.flush()
        assert json.loads(process.stdout.readline())["id"] == 0
        process.send_signal(number)
        assert [json.loads(line)["id"] for line in process.stdout] == [2]
        assert process.wait(30) == 128 + number
