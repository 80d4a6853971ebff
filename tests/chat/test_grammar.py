"""The reply obeys the schema, and is the same with every drafter."""

import json
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from fakes import Guessing, Scripted, saying
from folders import ROOT
from prompt_lookup import (
    AutoDrafter,
    Draft,
    Drafter,
    Grammar,
    InputError,
    PromptLookupDecoder,
    Sampler,
    load,
    stream_text,
)

SCHEMA = {
    "type": "object",
    "properties": {
        "a rather long name": {"type": "string", "maxLength": 12},
        "sizes": {"type": "array", "items": {"enum": [1, 20, "é"]}, "minItems": 3, "maxItems": 5},
        "finished": {"type": "boolean"},
    },
    "required": ["a rather long name", "sizes", "finished"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def steps(mistral):
    model, tokenizer = load(mistral)

    def run(drafter, sampler=None):
        decoder = PromptLookupDecoder(model, drafter, sampler, Grammar(tokenizer, SCHEMA))
        return list(decoder.steps([1, 3, 4], 200))

    return run


def tokens_of(steps):
    return [token for step in steps for token in step.tokens]


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [Sampler(), *(Sampler(temp=1.5, seed=i) for i in range(2))])
def test_the_reply_validates_and_no_tree_changes_it(steps, tokenizer, sampler):
    plain = steps(Drafter(), sampler)
    assert not any(step.draft.tokens for step in plain)
    jsonschema.validate(json.loads(tokenizer.decode(plain := tokens_of(plain))), SCHEMA)

    def tree(seen):  # at each depth, an allowed or forbidden wrong guess beside the right one
        ahead = plain[len(seen) - 3 :][:5]
        pairs = [(plain[(i * 7 + len(seen)) % len(plain)], right) for i, right in enumerate(ahead)]
        return Draft(
            [t for pair in pairs for t in pair], [i // 2 * 2 for i in range(2 * len(pairs))]
        )

    assert tokens_of(steps(AutoDrafter(9), sampler)) == plain
    assert tokens_of(drafted := steps(Guessing(tree), sampler)) == plain
    assert len(drafted) < len(plain) / 4


def test_forced_tokens_are_drafted_and_forbidden_guesses_are_not(steps):
    found = steps(Guessing(lambda _: [5, 5]))  # a control token, which JSON never allows
    guesses = sum(len(step.draft.tokens) for step in found)
    assert guesses == len(tokens_of(found)) - len(found) > 5


def test_a_model_may_lay_out_its_json_but_not_write_blanks_for_ever(tokenizer):
    def reply(model):
        decoder = PromptLookupDecoder(model, Drafter(), grammar=Grammar(tokenizer, schema))
        return tokenizer.decode(list(decoder.generate([1], 200)))

    schema, pretty = {"type": "array", "maxItems": 2}, "[\n  1,\n  2\n]"
    assert reply(saying(tokenizer, tokenizer.encode(f"\n{pretty}")[3:])) == pretty
    scores = np.zeros(32768)
    scores[[tokenizer.vocabulary[name] for name in ("<0x0A>", "▁", "]")]] = 3, 2, 1
    assert json.loads(reply(Scripted(lambda _: scores, eos=[2], vocab=32768))) == []


def test_a_real_model_gives_valid_json(command, smol):
    path = ROOT / "examples" / "outage.schema.json"
    prompt = "Report this in few words: a full disk took the shop down for 9 minutes."
    flags = "--model", smol, "--prompt", prompt, "--json-schema", path, "--json"
    whole = json.loads(command("main", *flags, "-m", 900).out)
    jsonschema.validate(json.loads(whole["text"]), json.loads(path.read_text()))
    assert whole["finish_reason"] == "stop"


@pytest.mark.parametrize(
    "schema, cause",
    [
        ("{", "JSON schema"),
        ("[]", "not a JSON object"),
        ('{"type": "array", "uniqueItems": true}', "uniqueItems"),
        ('{"type": "integer", "minimum": 2, "maximum": 1}', "minimum"),
        ('{"$ref": "other.json"}', "unsupported"),
    ],
)
def test_an_unsupported_schema_is_refused_before_the_model_loads(refused, schema, cause):
    flags = "--model", "./absent", "--prompt", "a", "--json-schema", "-"
    assert cause in refused("main", *flags, stdin=schema.encode())


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    id: pydantic.UUID4


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    tag: int = pydantic.Field(ge=-(2**63), le=2**63 - 1)
    scores: dict[Literal["a", "b"], bool]
    secret: pydantic.SecretStr = pydantic.Field(max_length=3)


PETS = pydantic.TypeAdapter(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")])
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([a-z_'+\-\.]{0,3})[a-z]@([a-z]{1,3}\.){1,2}[a-z]{2}$"


@pytest.mark.parametrize(
    "schema",
    [
        PETS.json_schema(),
        {"type": "string", "format": "email", "pattern": ZOD_EMAIL},
        {"type": "object", "propertyNames": {"type": "string"}, "maxProperties": 0},
        {"anyOf": [{"not": {}}, {"enum": [2**53 - 1]}], "default": float("inf")},
        {"type": "array", "maxItems": 0, "uniqueItems": False, "$schema": "urn:mine"},
        {"const": {"title": 1, "not": {}}},
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_what_pydantic_and_zod_emit_is_followed(tokenizer, schema, seed):
    logits = np.zeros(32768)
    logits[[tokenizer.vocabulary[mark] for mark in '"}']] = 7  # so that a string or object ends
    model = Scripted(lambda _: logits, eos=[2], vocab=32768)
    decoder = PromptLookupDecoder(model, None, Sampler(1.0, seed=seed), Grammar(tokenizer, schema))
    *_, last = pieces = list(stream_text(decoder, tokenizer, [1], 300))
    assert last.finish_reason == "stop"
    jsonschema.validate(json.loads("".join(piece.text for piece in pieces)), schema)


def chained(n, link):
    definitions = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(n)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{n}": {"type": "null"}}}


@pytest.mark.parametrize(
    "schema, cause",
    [
        (chained(5000, lambda ref: ref), "too deeply"),
        (chained(5000, lambda ref: {"anyOf": [ref, {"$ref": "#"}]}), "too deeply"),
        ({"properties": {str(i): {} for i in range(50_000)}}, "over 50,000 parts"),
        ({"const": {"id": 2**60 + 1}}, "rounded"),
        ({"type": "integer", "minimum": 2**60 + 1}, "rounded"),
        ({"properties": 3}, "wrong kind"),
    ],
    ids=range(6),
)
def test_a_schema_that_would_crash_or_be_misread_is_refused(tokenizer, schema, cause):
    with pytest.raises(InputError, match=cause):
        Grammar(tokenizer, schema)


def test_json_that_a_stop_string_cuts_is_not_called_complete(tokenizer):
    model = saying(tokenizer, tokenizer.encode("\n[1,2]")[3:])
    decoder = PromptLookupDecoder(model, grammar=Grammar(tokenizer, {"type": "array"}))
    assert list(stream_text(decoder, tokenizer, [1], stop=","))[-1].finish_reason == "length"
