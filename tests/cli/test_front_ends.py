"""Every front end gives the same reply for the same settings, with every kind of model."""

import json
from functools import cache
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

from fakes import Watched
from families import KINDS, write_folder
from prompt_lookup import Drafter, PromptLookupDecoder, Sampler, generate_many, load, stream_text
from servers import serving

TEXT, LIMIT = "one two one two one", 10
WAYS = "command", "chat", "edit", "batch", "batch_flags", "many", "server"
SETTINGS = {
    "greedy": {},
    "sampled": {"temp": 1.5, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.3},
    "adjusted": {
        "frequency_penalty": 2.0,
        "presence_penalty": -1.0,
        "logit_bias": {"1000": 100, "2000": 97},
        "logprobs": 2,
    },
}


@pytest.fixture(scope="module")
def load_once(mistral, tmp_path_factory):
    @cache
    def load_kind(kind):
        if kind == "ours":
            return load(mistral)
        return load(write_folder(tmp_path_factory.mktemp("family"), KINDS[kind]))

    return load_kind


@pytest.fixture
def loaded(load_once, kind):
    return load_once(kind)


@pytest.fixture
def ways(loaded, command, monkeypatch, tmp_path):
    """Each front end, as a function from settings to its report of the reply."""
    model, tokenizer = Watched(loaded[0]), loaded[1]
    monkeypatch.setattr("prompt_lookup.runners.load.load", lambda *_: (model, tokenizer))

    def main(settings, *more, stdin=b""):
        flags = ["--no-prior", "--n-draft", 3, "-m", LIMIT, "--seed", 7, "--json", *more]
        for name, value in settings.items():
            flags += ["--" + name.replace("_", "-"), json.dumps(value)]
        return json.loads(command("main", *flags, stdin=stdin).out)

    def edit(settings):
        (path := tmp_path / "a.txt").write_text(f"{TEXT}\n")
        return main(settings, "--edit", path, "--prompt", "Shorten it.")

    def line(settings):
        return settings | {"prompt": TEXT, "seed": 7, "max_tokens": LIMIT}

    def server(settings):
        body = {"temperature" if k == "temp" else k: v for k, v in line(settings).items()}
        body |= {"logprobs": True, "top_logprobs": body["logprobs"]} if "logprobs" in body else {}
        said = [{"role": "user", "content": body.pop("prompt")}]
        with serving(model, tokenizer) as client:
            reply = client.chat.completions.create(model="", messages=said, extra_body=body)
        choice = reply.choices[0].to_dict()
        scores = {"logprobs": choice["logprobs"]["content"]} if choice["logprobs"] else {}
        return {"text": choice["message"]["content"], **scores}

    def batch(settings):
        return main({}, "--batch", "-", stdin=json.dumps(line(settings)).encode())

    return SimpleNamespace(
        model=model,
        command=lambda settings: main(settings, "--prompt", TEXT),
        chat=lambda settings: main(settings, "--chat", stdin=TEXT.encode()),
        edit=edit,
        batch=batch,
        batch_flags=lambda settings: main(
            settings, "--batch", "-", stdin=json.dumps(line({})).encode()
        ),
        many=lambda settings: next(generate_many(model, tokenizer, [line(settings)])),
        server=server,
    )


def plain_decoding(model, tokenizer, ids, settings, **options):
    fields = {name: value for name, value in settings.items() if not name.startswith("log")}
    sampler = Sampler(seed=7, **fields) if "logit_bias" not in settings else None
    bias = tuple((int(token), x) for token, x in settings.get("logit_bias", {}).items())
    sampler = sampler or Sampler(prompt_length=len(ids), bias=bias, **fields)
    decoder = PromptLookupDecoder(model, Drafter(), sampler)
    return list(stream_text(decoder, tokenizer, ids, LIMIT, **options))


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind, way, name",
    [
        *product(["ours"], WAYS, SETTINGS),
        *zip(KINDS, ["command", "chat", "server"], SETTINGS, strict=True),
    ],
)
def test_a_front_end_gives_plain_decoding_s_reply(loaded, ways, way, name):
    (model, tokenizer), settings = loaded, SETTINGS[name]
    said = getattr(ways, way)(settings)
    ids = said["prompt_ids"] if way == "edit" else tokenizer.encode_chat(TEXT)
    pieces = plain_decoding(model, tokenizer, ids, settings, continues=way == "edit")
    assert said["text"] == "".join(piece.text for piece in pieces)
    assert ("logprobs" in said) == (name == "adjusted")

    if name == "adjusted":
        assert {1000, 2000} == {token for piece in pieces for token in piece.tokens}
        for scored, piece in zip(said["logprobs"], pieces[:-1], strict=True):
            row = piece.step.logits[0].astype(float)
            row -= np.logaddexp.reduce(row)
            assert scored["logprob"] == pytest.approx(row[piece.tokens[0]], abs=1e-3)
            best = [rival["logprob"] for rival in scored["top_logprobs"]]
            assert best == pytest.approx(np.sort(row)[:-3:-1], abs=1e-3)
    if way != "server":
        assert sum(ways.model.rows) == len(ids) + said["passes"] + said["drafted"]
        assert said["passes"] + said["accepted"] == LIMIT - 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind, way", [("ours", "batch"), ("ours", "server"), *((kind, "many") for kind in KINDS)]
)
def test_a_front_end_with_several_requests_shares_their_passes(loaded, ways, command, way):
    model, tokenizer = ways.model, loaded[1]
    prompts = [f"{word} {i}" for i, word in enumerate(["Hi", "Why", "Count to", "Name"])]
    if way == "batch":
        lines = "\n".join(json.dumps({"prompt": text}) for text in prompts).encode()
        command("main", "--batch", "-", "-m", 30, "--drafter", "none", stdin=lines)
    elif way == "many":
        list(generate_many(model, tokenizer, prompts, 4, Drafter, max_tokens=30))
    else:
        with serving(model, tokenizer, parallel=4) as client:
            client.completions.create(model="", prompt="Hi", n=4, max_tokens=30, temperature=2)
    assert sum(model.rows) >= 4 * 29 and len(model.rows) <= 1.5 * 30
