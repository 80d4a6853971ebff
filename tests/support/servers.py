"""A real server on loopback, around any model, with the official client."""

import socket
import threading
from contextlib import contextmanager, suppress

import openai
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from fakes import Scripted, engine_for
from prompt_lookup import AutoDrafter
from prompt_lookup.engine.query import Query
from prompt_lookup.engine.request import Request
from prompt_lookup.server.app import Options, serve

HELLO = [{"role": "user", "content": "Hello"}]


def quickly_made(sdk):
    """Options for a client. Loopback has no TLS, and reading the certificates takes long."""
    return {"max_retries": 0, "http_client": sdk.DefaultHttpxClient(verify=False)}


@contextmanager
def serving(model, tokenizer, parallel=1, cache_bytes=10**9, prompts=None, drafter=None, **changes):
    closing = threading.Event()

    def stop_if_closing():
        if closing.is_set():
            raise KeyboardInterrupt

    drafter = drafter or (lambda: AutoDrafter(7))
    engine = engine_for(model, tokenizer, drafter, parallel, cache_bytes, prompts)

    def run():
        with suppress(KeyboardInterrupt):
            serve(engine, settings, listener, lambda: None, stop_if_closing)

    defaults = Query().updated({"seed": 0, "max_tokens": changes.pop("max_tokens", 200)})
    settings = Options("tiny", defaults, **{"api_key": None, "hosts": ()} | changes)
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    (thread := threading.Thread(target=run, daemon=True)).start()
    key = settings.api_key or "-"
    with openai.OpenAI(base_url=url, api_key=key, **quickly_made(openai)) as client:
        try:
            yield client
        finally:
            closing.set()
            engine.submit(Request([0])).cancelled = True  # this wakes it
            thread.join(10)


def replying(tokenizer, *parts, **options):
    """A model that says these texts and control tokens after any prompt."""
    ids = []
    for part in parts:
        line = tokenizer.encode("\n", bos=False)
        plain = tokenizer.encode(f"\n{part}", bos=False)[len(line) :]  # with no space before it
        ids += [tokenizer.vocabulary[part]] if part.isupper() and part[0] == "[" else plain
    ids.append(tokenizer.eos_id)

    class Replying(Scripted):
        def __call__(self, tokens, cache, positions=None, mask=None, last_only=False):
            if last_only:
                self.start = cache.offset + len(tokens)
            return super().__call__(tokens, cache, positions, mask, last_only)

    vocab = max(tokenizer.vocabulary.values()) + 1
    model = Replying(lambda seen: ids[min(len(seen) - model.start, len(ids) - 1)], ids[-1:], vocab)
    vars(model.args).update(options)
    return model


def chat(client, messages=HELLO, **options):
    """Return the reply, after checking that it is valid and that streaming gives the same one."""
    create = client.chat.completions.create
    whole = ChatCompletion.model_validate(
        create(model="any", messages=messages, **options).to_dict()
    )
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    stream = create(model="any", messages=messages, **options, **streaming)
    *chunks, last = (ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in stream)
    deltas = [chunk.choices[0].delta.to_dict() for chunk in chunks]
    message = whole.choices[0].message.to_dict()
    for key in ("content", "reasoning_content"):
        assert "".join(delta.get(key, "") for delta in deltas) == (message.get(key) or "")
    calls = []
    for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
        if call.pop("index") == len(calls):
            calls.append(call)
        else:
            calls[-1]["function"]["arguments"] += call["function"]["arguments"]
    assert calls == message.get("tool_calls", [])
    reasons = [chunk.choices[0].finish_reason for chunk in chunks]
    assert reasons == [None] * (len(chunks) - 1) + [whole.choices[0].finish_reason]
    assert not last.choices and last.usage.total_tokens == whole.usage.total_tokens
    return whole
