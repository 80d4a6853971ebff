"""Models and drafters that need no files."""

import sys
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from prompt_lookup import PromptLookupDecoder
from prompt_lookup.core.rope import RoPEArgs
from prompt_lookup.decoder import Draft, Drafter, Step
from prompt_lookup.drafters.factory import DrafterFactory
from prompt_lookup.engine.engine import Engine
from prompt_lookup.engine.prefix_cache import PrefixCache
from prompt_lookup.engine.request import Request
from prompt_lookup.extensions.generation import OverlappingDrafter
from prompt_lookup.model import Mistral, ModelArgs
from prompt_lookup.system.machine import has_gpu

needs_kernels = pytest.mark.skipif(
    sys.platform != "linux" or has_gpu(), reason="the kernels are for Linux without a GPU"
)
BACKENDS = ["pure-mlx", pytest.param("kernels", marks=needs_kernels)]


def rounds_bfloat16_inputs():
    from prompt_lookup.runners.cpu.formats import HAS_FAST_PAIRS

    return HAS_FAST_PAIRS


def tiny(
    backend="pure-mlx",
    window=None,
    vocab=24,
    dtype=mx.float32,
    bits=None,
    context=4096,
    sizes=(64, 128, 4, 2, 16),  # hidden, MLP, heads, KV heads, head
    group=64,
    threads=None,
    tied=False,
    **options,
):
    """A small Mistral with random weights."""
    mx.random.seed(0)
    model = Mistral(
        ModelArgs(*sizes, vocab, 1e-5, context, RoPEArgs(1e4), (window,) * 2, tied, **options)
    )
    model.apply(lambda w: w * 4 if w.ndim == 2 else w)  # so that the context sways the pick
    model.set_dtype(dtype)
    if bits:
        nn.quantize(model, group, bits)
    if backend == "kernels":
        from prompt_lookup.runners.cpu.leaves import accelerate

        accelerate(model, threads)
    return model


class _TokenCache:
    def __init__(self):
        self.tokens, self.fed = [], []

    offset = property(lambda self: len(self.tokens))
    nbytes = offset

    def reserve(self, length):
        pass

    def keep(self, rows):
        self.tokens += [self.fed[row] for row in rows]

    def truncate(self, length):
        del self.tokens[length:]


class Scripted:
    """A model whose logits, or whose pick, are `rule(all the tokens that a row can see)`."""

    prefill_step = 512
    make_cache = _TokenCache
    takes_drafts = takes_trees = True

    def __init__(self, rule, eos=(), vocab=100, context=10**6):
        self.rule, self.eos_ids, self.rows_fed = rule, frozenset(eos), []
        self.args = SimpleNamespace(vocab_size=vocab, max_position_embeddings=context)

    def __call__(self, tokens, cache, positions=None, mask=None, last_only=False):
        cache.fed = list(tokens)
        self.rows_fed.append(len(tokens))
        rows = [[True] * len(tokens)] if last_only else mask
        logits = np.zeros((len(rows), self.args.vocab_size), np.float32)
        for out, row in zip(logits, rows, strict=True):
            said = self.rule(
                cache.tokens + [t for t, sees in zip(tokens, row, strict=True) if sees]
            )
            if np.isscalar(said):
                out[said] = 50
            else:
                out[:] = said
        return logits


def counting():
    """A model that picks the number after the last one."""
    return Scripted(lambda seen: (seen[-1] + 1) % 100)


def reciting(prompt, reply, **options):
    """A model that answers `prompt` with `reply`, over and over."""
    return Scripted(lambda seen: reply[(len(seen) - len(prompt)) % len(reply)], **options)


def saying(tokenizer, reply, **options):
    """A model that answers its first prompt with `reply`, a text or ids, and then stops."""
    ids = [*(tokenizer.encode(reply, bos=False) if isinstance(reply, str) else reply), 2]

    def rule(seen):
        model.prompt = model.prompt or seen
        return ids[min(len(seen) - len(model.prompt), len(ids) - 1)]

    model = Scripted(rule, eos=[2], vocab=32768, **options)
    model.prompt, model.prefill_step = None, 10**6
    return model


def report_step(drafter, step):
    drafter.tokens.extend(step.tokens)
    drafter.on_step(step)


def fed(drafter, text, split=None):
    """The drafter as a decoder leaves it, after a prompt of `split` tokens and then the rest."""
    drafter.tokens[:] = text[:split]
    drafter.on_start(text[:split])
    report_step(drafter, Step(Draft(), [0], text[split:] if split else [], None))
    return drafter


class Guessing(OverlappingDrafter):
    """A drafter that proposes `rule(the text so far)`: a Draft, or a list for a chain."""

    def __init__(self, rule):
        self.rule = rule

    def propose(self):
        draft = self.rule(self.tokens)
        return draft if isinstance(draft, Draft) else Draft(list(draft))


def oracle(text, n):
    """Drafts the next `n` tokens of `text`."""
    return Guessing(lambda seen: text[len(seen) : len(seen) + n])


def random_trees(text, random):
    """Drafts any tree of guesses at `text`: right ones, wrong ones, and ids that do not exist."""

    def any_tree(seen):
        future = text[len(seen) :] + [0] * 20
        tokens, parents, depths = [], [], [0]
        for row in range(random.randrange(14)):
            parent = random.choice([row, random.randint(0, row)])
            right, wrong = future[depths[parent]], random.randrange(24)
            hostile = random.choice([-1, 24, 10**9])
            tokens += random.choices([right, wrong, hostile], [30, 12, 1])
            parents.append(parent)
            depths.append(depths[parent] + 1)
        return Draft(tokens, parents)

    return Guessing(any_tree)


def generate(model, prompt, limit, drafter=None, sampler=None):
    """Return the reply's tokens. With no drafter, this is plain decoding."""
    return list(PromptLookupDecoder(model, drafter or Drafter(), sampler).generate(prompt, limit))


class Watched:
    """A model that notes the rows of each pass."""

    def __init__(self, model):
        self.model, self.rows = model, []

    def __getattr__(self, name):
        return getattr(self.model, name)

    def __call__(self, tokens, *arguments, **options):
        self.rows.append(len(tokens))
        return self.model(tokens, *arguments, **options)


def engine_for(model, tokenizer, kind=Drafter, parallel=4, cache_bytes=10**9, disk=None, **more):
    return Engine(
        model, tokenizer, DrafterFactory(kind), parallel, PrefixCache(cache_bytes, disk), **more
    )


def finish(engine):
    while engine.replies:
        engine.step()


def run_alone(engine, request):
    """Run one request, and return the reply and its streamed pieces."""
    pieces = []
    reply = engine.submit(request, pieces.append)
    finish(engine)
    if reply.error:
        raise reply.error
    return reply, pieces


def in_a_batch(model, prompts, limit, make_drafter):
    """The replies, from the engine that runs --batch and --serve. They have no text."""
    no_text = SimpleNamespace(decode=lambda ids: "", control_name=lambda token: None)
    engine = engine_for(model, no_text, make_drafter)
    replies = [engine.submit(Request(prompt, limit)) for prompt in prompts]
    finish(engine)
    return replies
