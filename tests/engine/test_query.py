"""A setting is accepted, refused and understood alike in every front end."""

import json
from operator import attrgetter

import pytest

import prompt_lookup as pl
from prompt_lookup.chat.messages import read_messages
from prompt_lookup.engine import reply
from servers import HELLO, serving

REFUSED = object()
BASE = {"max_tokens": 3, "seed": 5}
# The settings, the attribute of the request that shows them, and its value.
CASES = [
    ({"temperature": 3}, "sampler.temp", 3),
    ({"temp": 0.5}, "sampler.temp", 0.5),
    ({"temperature": -1}, "", REFUSED),
    ({"top_p": 0.5}, "sampler.top_p", 0.5),
    ({"top_p": 2}, "", REFUSED),
    ({"top_k": -1}, "sampler.top_k", 0),
    ({"top_k": 2.0}, "sampler.top_k", 2),
    ({"top_k": -2}, "", REFUSED),
    ({"min_p": 0.1}, "sampler.min_p", 0.1),
    ({"seed": -1}, "sampler.seed", 2**63 - 1),
    ({"seed": 0.5}, "", REFUSED),
    ({"repetition_penalty": 1.5}, "sampler.repetition_penalty", 1.5),
    ({"frequency_penalty": 1}, "sampler.frequency_penalty", 1),
    ({"presence_penalty": 3}, "", REFUSED),
    ({"logit_bias": {"7": -5}}, "sampler.bias", ((7, -5),)),
    ({"logit_bias": {"999999": 1}}, "", REFUSED),
    ({"max_tokens": 2.0}, "max_tokens", 2),
    ({"max_tokens": 0.5}, "", REFUSED),
    ({"stop": [""]}, "stop", ()),
    ({"stop": ["x"]}, "stop", ("x",)),
    ({"stop": ["x" * 1000] * 17}, "stop", ("x" * 1000,) * 17),
    ({"stop": ["x" * 1001]}, "", REFUSED),
    ({"json_schema": {"enum": [1]}, "stop": ["x"]}, "has_schema", True),
    ({"json_schema": {"typo": 1}}, "", REFUSED),
]
LOGPROB_CASES = [
    ({"logprobs": False, "top_logprobs": 0}, None),
    ({"logprobs": True}, 0),
    ({"logprobs": True, "top_logprobs": 2}, 2),
    ({"top_logprobs": 2}, 2),
    ({"logprobs": 3}, 3),
]
ROUTES = {
    "chat/completions": {"messages": HELLO},
    "completions": {"prompt": "Hello"},
    "responses": {"input": "Hello"},
    "messages": {"messages": HELLO},
}


@pytest.fixture
def front_ends(command, say, tokenizer, monkeypatch):
    """Each function sends some settings, and returns the requests that were decoded."""
    model, requests, add = say("1"), [], reply.Reply.add

    def noting(self, piece):
        requests.append(self.request)
        add(self, piece)

    def flags(settings):
        for name, value in settings.items():
            for each in value if isinstance(value, list) else [value]:
                text = each if isinstance(each, str) else json.dumps(each)
                yield f"--{name.replace('_kwargs', '_config').replace('_', '-')}={text}"

    def batch(line):
        command("main", "--batch", "-", stdin=json.dumps(line).encode())

    def python(settings):
        try:
            pl.generate(model, tokenizer, "Hello", **settings)
        except pl.InputError:
            return

    def posting(route):
        def post(settings):
            response = client._client.post(
                f"{client.base_url}{route}", json=ROUTES[route] | settings
            )
            assert response.status_code in (200, 400)

        return post

    def sending(send):
        def run(settings):
            requests.clear()
            send(BASE | settings)
            return list(requests)

        return run

    monkeypatch.setattr(reply.Reply, "add", noting)
    with serving(model, tokenizer) as client:
        ways = {
            "prompt": lambda settings: command("main", "Hello", *flags(settings)),
            "chat": lambda settings: command("main", "--chat", *flags(settings), stdin=b"Hello"),
            "line": lambda settings: batch({"prompt": "Hello"} | settings),
            "OpenAI line": lambda settings: batch({"body": {"messages": HELLO} | settings}),
            "generate": python,
            "generate_many": lambda x: list(
                pl.generate_many(model, tokenizer, [{"prompt": "a"} | x])
            ),
            **{route: posting(route) for route in ROUTES},
        }
        yield {name: sending(send) for name, send in ways.items()}


def test_every_front_end_treats_each_setting_alike(front_ends):
    for settings, attribute, expected in CASES:
        for name, send in front_ends.items():
            requests = send(settings)
            value = attrgetter(attribute or "stop")(requests[0]) if requests else REFUSED
            assert value == expected, (name, settings)


def test_every_spelling_of_logprobs_has_one_meaning(front_ends):
    for settings, expected in LOGPROB_CASES:
        for name in ("line", "OpenAI line", "generate_many", "chat/completions", "completions"):
            assert front_ends[name](settings)[0].logprobs == expected, (name, settings)


@pytest.mark.parametrize(
    "options", [{"enable_thinking": False}, {"thinking": False}, {"reasoning_effort": "none"}]
)
def test_every_spelling_of_the_thinking_switch_reaches_the_template(
    front_ends, monkeypatch, options
):
    seen, encode = [], pl.Tokenizer.encode_in_format

    def noting(self, messages, tools, prefix, options, format):
        seen.append(options)
        return encode(self, messages, tools, prefix, options, format)

    monkeypatch.setattr(pl.Tokenizer, "encode_in_format", noting)
    for name in front_ends.keys() - {"completions"}:
        assert front_ends[name]({"chat_template_kwargs": options}), name
        assert seen.pop() == options | {"enable_thinking": False, "thinking": False}, name


def test_encoding_does_not_change_the_messages(tokenizer):
    """Finding checkpoints encodes the same messages again, so encoding must leave them intact."""
    messages = read_messages(HELLO, "Be kind.", ())
    tokenizer.encode_in_format(messages, (), "", {}, tokenizer.format)
    assert [message.text for message in messages] == ["Be kind.", "Hello"]
