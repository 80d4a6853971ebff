"""A draft model of any vocabulary saves passes, and never changes the reply."""

import json
import random
import sys

import mlx.core as mx
import numpy as np
import pytest
from tokenizers import Tokenizer as Library
from tokenizers import decoders, models, pre_tokenizers, trainers

from fakes import Scripted, generate, tiny
from folders import CHATML, CHATML_MARKS, V1, V3, random_model, save, write_tekken
from prompt_lookup import (
    AutoDrafter,
    Draft,
    Drafter,
    Grammar,
    InputError,
    ModelDrafter,
    PromptLookupDecoder,
    Sampler,
    Tokenizer,
    load_draft_model,
)
from prompt_lookup.chat.retemplate import retemplated
from prompt_lookup.drafters import asking
from prompt_lookup.drafters.reader import Reader
from prompt_lookup.drafters.translation import TranslatedModel, Translator, encode_fragment

QUESTION = "How do plants eat?"
ANSWER = (
    "Photosynthesis turns light, water and carbon dioxide into sugar.\n\nChlorophyll absorbs "
    "red wavelengths, so leaves look green: about 1,200 species were measured in 2019."
)
SPLIT = "Leaves look green in light and water. Grüße, 植物 🌱🦠 שלום and more"
TARGETS = ["sentencepiece", "tekken", "byte-level"]
DRAFTERS = {"model": ModelDrafter, "auto": lambda small: AutoDrafter(3, draft_model=small)}


def byte_level(folder, size):
    library = Library(models.BPE())
    library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    library.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=list(CHATML_MARKS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    library.train_from_iterator([ANSWER, QUESTION], trainer)
    library.save(str(folder / "tokenizer.json"))
    config = {"chat_template": CHATML, "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizer(folder)


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    tekken = tmp_path_factory.mktemp("tekken")
    write_tekken(tekken, "v3")
    return {
        "sentencepiece": Tokenizer(V3),
        "tekken": Tokenizer(tekken),
        "byte-level": byte_level(tmp_path_factory.mktemp("target"), 310),
        "small": byte_level(tmp_path_factory.mktemp("small"), 400),
    }


class Reciter(Scripted):
    """Knows one text in its own tokens. It also answers the passes that have no mask."""

    def __init__(self, tokenizer, text, **options):
        prompt = tokenizer.encode_chat([QUESTION])
        reply = [*encode_fragment(tokenizer, text.encode()), tokenizer.eos_id]
        self.prompt, self.reply = prompt, reply

        def rule(seen):
            n = len(seen) - len(prompt)
            return reply[n] if seen == prompt + reply[:n] and n < len(reply) else 100

        super().__init__(rule, [tokenizer.eos_id], tokenizer.codec.size, **options)


def noisy(tokenizer, **options):
    """A model whose logits are random, but depend only on the text. It writes control tokens."""

    def rule(seen):
        logits = np.random.default_rng(seen).normal(size=tokenizer.codec.size)
        logits[:300] += 2
        logits[tokenizer.eos_id] = -99
        return 2 * logits

    return Scripted(rule, [tokenizer.eos_id], tokenizer.codec.size, **options)


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("text, least", [(ANSWER, 2.5), (SPLIT, 1.5)], ids=["prose", "split"])
def test_a_model_that_knows_the_reply_in_other_tokens_saves_passes(
    tokenizers, name, drafter, text, least
):
    target = Reciter(tokenizers[name], text)
    small = Reciter(tokenizers["small"], text)
    pair = TranslatedModel(small, tokenizers["small"], tokenizers[name])
    assert generate(target, target.prompt, 300, DRAFTERS[drafter](pair)) == target.reply[:-1]
    assert len(target.reply) / len(target.rows_fed) > least


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("case", ["greedy", "sampled", "schema", "long prompt"])
def test_the_reply_never_changes(tokenizers, name, drafter, case):
    tokenizer = tokenizers[name]
    small = noisy(tokenizers["small"], context=48 if case == "long prompt" else 10**6)
    pair = TranslatedModel(small, tokenizers["small"], tokenizer)
    prompt = tokenizer.encode_chat([SPLIT + ANSWER])
    sampler = Sampler(0.9, repetition_penalty=1.2, seed=5) if case == "sampled" else Sampler()
    schema = {"type": "array", "items": {"type": "string"}, "minItems": 20}
    grammar = Grammar(tokenizer, schema) if case == "schema" else None
    replies = [
        list(PromptLookupDecoder(noisy(tokenizer), each, sampler, grammar).generate(prompt, 30))
        for each in (Drafter(), DRAFTERS[drafter](pair))
    ]
    assert replies[0] == replies[1]
    assert len(small.rows_fed) > 2


@pytest.mark.parametrize("name", TARGETS)
def test_any_slice_of_bytes_is_encoded_to_the_same_bytes(tokenizers, name):
    """Explore slices of text that may begin or end inside a word or a character."""
    data = f"{SPLIT} 12345\n\n  {ANSWER}".encode()
    chooser = random.Random(0)
    for _ in range(100):
        start = chooser.randrange(len(data))
        fragment = data[start : start + chooser.randrange(20)]
        ids = encode_fragment(tokenizers[name], fragment)
        assert b"".join(map(tokenizers[name].spelling, ids)) == fragment


@pytest.mark.parametrize("name", TARGETS)
def test_the_draft_model_reads_the_conversation_in_its_own_template(tokenizers, name):
    turns = [QUESTION, ANSWER, "Thanks. And fungi?"]
    ids, begun = retemplated(
        tokenizers[name].encode_chat(turns), tokenizers[name], tokenizers["small"]
    )
    assert (ids, begun) == (tokenizers["small"].encode_chat(turns), b"")


def test_lookup_drafts_for_the_draft_model():
    text = [*range(40), *range(40)]
    target, small = (Scripted(lambda seen: text[len(seen) % 80]) for _ in range(2))
    assert generate(target, text[:44], 36, ModelDrafter(small, 5)) == text[44:]
    assert len(small.rows_fed) <= len(target.rows_fed) + 1  # one small pass gives five guesses


def test_auto_soon_stops_asking_a_useless_model(monkeypatch):
    now = [0.0]

    def ticking(seconds, rule):
        def timed(seen):
            now[0] += seconds
            return rule(seen)

        return Scripted(timed, vocab=1000)

    for module in (asking, sys.modules[Draft.__module__]):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    wrong = np.arange(1000.0) * -1
    small = ticking(0.02, lambda seen: wrong)
    target = ticking(1, lambda seen: len(seen) + 100)
    generate(target, [500], 200, AutoDrafter(draft_model=small))
    assert 2 <= len(small.rows_fed) < 30


def test_a_question_encodes_and_feeds_no_more_as_the_reply_grows(tokenizers, monkeypatch):
    target, own = tokenizers["sentencepiece"], tokenizers["small"]
    small = Scripted(lambda seen: 100, vocab=own.codec.size)
    translator = Translator(TranslatedModel(small, own, target))
    translator.start(target.encode_chat([QUESTION]))
    small.rows_fed.clear()
    lengths, encode = [], own.encode
    monkeypatch.setattr(
        own, "encode", lambda text, **kw: lengths.append(len(text)) or encode(text, **kw)
    )
    for token in target.encode(ANSWER * 3 + "植物" * 100, bos=False):
        translator.extend([token])
        translator.ask([])
    assert max(lengths) < 80 and max(small.rows_fed) < 20


def test_a_question_waits_for_the_device_once(monkeypatch):
    reader = Reader(tiny())
    reader.start([1, 2, 3, 4, 5])
    waits, wait = [], mx.eval
    monkeypatch.setattr(mx, "eval", lambda *arrays: waits.append(1) or wait(*arrays))
    reader.ask([6], ahead=[7, 8])
    assert reader.ask([6, 7, 8]) is not None
    reader.ask([9])
    assert len(waits) == 2


def test_a_model_whose_cache_cannot_go_back_is_refused():
    small = Scripted(lambda seen: 0)
    small.takes_drafts = False
    for make in DRAFTERS.values():
        with pytest.raises(InputError, match="its cache cannot go back"):
            make(small)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """A tiny model whose vocabulary is not that of `mistral`."""
    return save(random_model(vocab_size=32000), tmp_path_factory.mktemp("other"), V1)


def test_only_another_vocabulary_is_translated(mistral, other, tokenizer):
    assert isinstance(load_draft_model(other, tokenizer), TranslatedModel)
    assert not isinstance(load_draft_model(mistral, tokenizer), TranslatedModel)


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_a_prompt_and_a_batch_take_another_vocabulary(ask, other, drafter):
    flags = "--drafter", drafter, "--draft-model", other, "--n-draft", 3
    plain = ask("--prompt", QUESTION, "--drafter", "none")
    drafted = ask("--prompt", QUESTION, *flags)
    batched = ask("--batch", "-", *flags, stdin=json.dumps({"prompt": QUESTION}).encode())
    assert plain["tokens"] == drafted["tokens"] and drafted["drafted"]
    assert batched["text"] == plain["text"]
