"""Build the `Request` for a `Query`: encode its text, and apply its settings."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from prompt_lookup.chat.formats import TAGGED
from prompt_lookup.chat.lengths import check_length
from prompt_lookup.chat.messages import Message, read_messages
from prompt_lookup.chat.replies.reply_format import ReplyFormat
from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.core.errors import ContextFullError, InputError, SettingError
from prompt_lookup.core.ranges import MAX_TOKENS
from prompt_lookup.core.runner import Runner
from prompt_lookup.core.sampling import Sampler
from prompt_lookup.core.target import Target, checked_prompt, common_prefix
from prompt_lookup.engine.query import Query
from prompt_lookup.engine.request import Request

_BANNED = -1e9  # a bias that no logit can overcome
_ANOTHER_TURN = Message("user", ["\N{SNOWMAN}"])
_SHORTEST_SHARED = 64  # tokens; a shorter system prompt is not worth a checkpoint


def build_request(
    query: Query,
    model: Target,
    tokenizer: Tokenizer,
    encoded: Request | None = None,  # if the caller has encoded the prompt already
    defer_grammar: bool = False,  # if the caller will call `with_grammar`, which may be slow
) -> Request:
    encoded = encoded or encode(query, model, tokenizer)
    ids = checked_prompt(encoded.prompt_ids, model)
    if not all(0 <= token < model.args.vocab_size for token in query.logit_bias):
        raise SettingError("logit_bias", "logit_bias has an id that the model lacks; remove it")
    bias = {**dict(encoded.sampler.bias), **query.logit_bias}  # encoding may have banned tokens
    sampling: dict[str, Any] = {"seed": secrets.randbelow(10**6), **query.sampling}
    request = replace(
        encoded,
        max_tokens=query.max_tokens or MAX_TOKENS,
        sampler=Sampler(**sampling, bias=tuple(bias.items()), prompt_length=len(ids)),
        # When a grammar constrains the whole answer, a stop string could only cut a call short.
        stop=() if query.tools and query.is_constrained else query.stop,
        logprobs=query.logprobs,
    )
    return request if defer_grammar else request.with_grammar(query, tokenizer)


def encode(query: Query, model: Target, tokenizer: Tokenizer) -> Request:
    """Return a request for the query's text, without the query's decoding settings.

    The text is put in the chat template, unless it is raw or the model has no template.
    """
    if (query.prompt is None) == (query.messages is None):
        raise InputError("give either a prompt or messages")
    context = model.args.max_position_embeddings
    turns = query.messages or ([] if query.prompt is None else [query.prompt])
    if len(turns) >= context:
        raise ContextFullError(f"over {len(turns):,}", context)
    others = query.instruction, query.system, query.tools, query.prefill_response
    check_length(model, tokenizer, _without_old_thoughts(turns), others, query.chat_template_kwargs)

    messages = read_messages(turns, query.system, tokenizer.codec.controls)
    if query.instruction and messages[-1].role == "user":
        messages[-1].parts = [followed_by(messages[-1].text, query.instruction)]
    elif query.instruction:
        messages.append(Message("user", [query.instruction]))
    if query.raw or not (query.needs_template or tokenizer.has_chat_template):
        return Request(tokenizer.encode(messages[0].text), continues=True)
    return _in_template(query, messages, Runner.of(model), tokenizer)


def followed_by(text: str, instruction: str) -> str:
    return f"{text.rstrip()}\n\n{instruction}" if instruction else text


def _in_template(
    query: Query, messages: list[Message], model: Runner, tokenizer: Tokenizer
) -> Request:
    prefix = query.prefill_response
    options = query.chat_template_kwargs
    format = tokenizer.format_of_calls if query.tools else tokenizer.format
    if query.tools and query.is_constrained and format and format.parser:
        format = None  # we cannot enforce this format, so the model is told to use one that we can
    ids = tokenizer.encode_in_format(messages, query.tools, prefix, options, format)
    reply_format = ReplyFormat(format or TAGGED, in_answer=bool(prefix))
    if query.tools:
        schemas = {each["name"]: each.get("parameters") for each in query.callable_tools}
        reply_format = replace(reply_format, tools=schemas, one_call=query.one_call)
    request = _with_thought_settled(tokenizer, ids, reply_format, options.get("enable_thinking"))
    request = replace(request, continues=bool(prefix))
    if not model.traits.needs_checkpoints:
        return request

    # To find where the system prompt and tools end, compare with another conversation that shares
    # them.
    opening = next((i for i, message in enumerate(messages) if message.role != "system"), 0)
    others = [[*messages[:opening], _ANOTHER_TURN]]
    if messages[-1].role == "tool":  # the next user turn may drop the thoughts since the last one
        others.append([*messages, Message("assistant", ["."]), _ANOTHER_TURN])
    encoded = (tokenizer.encode_in_format(x, query.tools, "", options, format) for x in others)
    places = [common_prefix(ids, other) for other in encoded]
    return replace(request, checkpoints=[n for n in places if _SHORTEST_SHARED <= n < len(ids)])


def reply_format_after(tokenizer: Tokenizer, ids: list[int]) -> ReplyFormat | None:
    """Return the reply format for a prompt that the caller has already encoded."""
    return _with_thought_settled(
        tokenizer, ids, ReplyFormat(tokenizer.format or TAGGED), None
    ).reply_format


def _with_thought_settled(
    tokenizer: Tokenizer, ids: list[int], reply_format: ReplyFormat, thinks: bool | None
) -> Request:
    """Work out whether the reply may begin with a thought.

    Not every template has a switch for thinking. So with thinking off, we close any thought that
    the prompt has opened, and ban the tokens that would open another.
    """
    format = reply_format.format
    vocabulary = tokenizer.vocabulary
    ending = "".join(tokenizer.control_name(i) or tokenizer.decode([i]) for i in ids[-8:]).rstrip()
    ending = "" if reply_format.in_answer else ending
    opened = next((x for x in format.thoughts if ending.endswith(x.opening)), None)
    if thinks is not False:
        is_closed = reply_format.in_answer or any(ending.endswith(x.end) for x in format.thoughts)
        possible = None if opened or is_closed else tokenizer.thought
        reply_format = replace(reply_format, open_thought=opened, possible_thought=possible)
        return Request(ids, reply_format=reply_format)
    closing = opened.end if opened else ""
    if format.header and not reply_format.in_answer:
        # An empty thought is followed by the header of the next channel.
        closing = "".join(format.thoughts[0]) + format.header
    for part in filter(None, re.split("(<[^<>]+>)", closing)):
        ids = ids + ([vocabulary[part]] if part in vocabulary else tokenizer.encode(part, False))
    openings = (x.opening.removesuffix("thought") for x in format.thoughts)
    bans = tuple((vocabulary[x], _BANNED) for x in openings if x in vocabulary)
    return Request(ids, sampler=Sampler(bias=bans), reply_format=reply_format)


def _without_old_thoughts(turns: Sequence[Any]) -> list[Any]:
    """Remove the thoughts before the last user message, as most chat templates do."""
    turns = [turn if isinstance(turn, Mapping) else {"content": turn} for turn in turns]
    last = max((i for i, turn in enumerate(turns) if turn.get("role") == "user"), default=0)
    return [{**turn, "reasoning_content": ""} for turn in turns[:last]] + turns[last:]
