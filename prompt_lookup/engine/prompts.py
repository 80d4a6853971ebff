"""Encode a query's text or messages as a prompt."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from prompt_lookup.chat.formats import TAGGED
from prompt_lookup.chat.lengths import check_length
from prompt_lookup.chat.messages import Message, read_messages
from prompt_lookup.chat.replies.reply_format import ReplyFormat
from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.core.errors import ContextFullError, InputError
from prompt_lookup.core.runner import Runner
from prompt_lookup.core.target import Target, common_prefix
from prompt_lookup.engine.query import Query

_ANOTHER_TURN = Message("user", ["\N{SNOWMAN}"])
_SHORTEST_SHARED = 64  # tokens; a shorter system prompt is not worth a checkpoint


class Prompt(NamedTuple):
    ids: list[int]
    checkpoints: tuple[int, ...] = ()  # lengths of the prefixes that later prompts may share
    reply_format: ReplyFormat | None = None  # None for a raw prompt
    banned: tuple[int, ...] = ()  # tokens that the reply must not contain
    continues: bool = False  # the reply continues the prompt's text, so a leading space matters


def encode(query: Query, model: Target, tokenizer: Tokenizer) -> Prompt:
    """Encode the query's text, in the chat template unless it is raw or the model has none."""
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
        return Prompt(tokenizer.encode(messages[0].text), continues=True)
    return _in_template(query, messages, Runner.of(model), tokenizer)


def followed_by(text: str, instruction: str) -> str:
    return f"{text.rstrip()}\n\n{instruction}" if instruction else text


def _in_template(
    query: Query, messages: list[Message], model: Runner, tokenizer: Tokenizer
) -> Prompt:
    prefix = query.prefill_response
    options = query.chat_template_kwargs
    format = tokenizer.format_of_calls if query.tools else tokenizer.format
    if query.tools and query.is_constrained and format and format.parser:
        format = None  # we cannot enforce this format, so the model is told to use one that we can
    ids = tokenizer.encode_in_format(messages, query.tools, prefix, options, format)
    reply_format = ReplyFormat(format or TAGGED, in_answer=bool(prefix))
    if query.tools:
        reply_format = replace(reply_format, tools=query.callable_tools, one_call=query.one_call)
    prompt = _with_thought_settled(tokenizer, ids, reply_format, options.get("enable_thinking"))
    prompt = prompt._replace(continues=bool(prefix))
    if not model.traits.needs_checkpoints:
        return prompt

    # To find where the system prompt and tools end, compare with another conversation that shares
    # them.
    opening = next((i for i, message in enumerate(messages) if message.role != "system"), 0)
    others = [[*messages[:opening], _ANOTHER_TURN]]
    if messages[-1].role == "tool":  # the next user turn may drop the thoughts since the last one
        others.append([*messages, Message("assistant", ["."]), _ANOTHER_TURN])
    encoded = (tokenizer.encode_in_format(x, query.tools, "", options, format) for x in others)
    places = [common_prefix(ids, other) for other in encoded]
    return prompt._replace(checkpoints=tuple(n for n in places if _SHORTEST_SHARED <= n < len(ids)))


def reply_format_after(tokenizer: Tokenizer, ids: list[int]) -> ReplyFormat | None:
    """Return the reply format for a prompt that the caller has already encoded."""
    return _with_thought_settled(
        tokenizer, ids, ReplyFormat(tokenizer.format or TAGGED), None
    ).reply_format


def _with_thought_settled(
    tokenizer: Tokenizer, ids: list[int], reply_format: ReplyFormat, thinks: bool | None
) -> Prompt:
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
        return Prompt(
            ids, (), replace(reply_format, open_thought=opened, possible_thought=possible)
        )
    closing = opened.end if opened else ""
    if format.header and not reply_format.in_answer:
        # An empty thought is followed by the header of the next channel.
        closing = "".join(format.thoughts[0]) + format.header
    for part in filter(None, re.split("(<[^<>]+>)", closing)):
        ids = ids + ([vocabulary[part]] if part in vocabulary else tokenizer.encode(part, False))
    openings = (x.opening.removesuffix("thought") for x in format.thoughts)
    return Prompt(ids, (), reply_format, tuple(vocabulary[x] for x in openings if x in vocabulary))


def _without_old_thoughts(turns: Sequence[Any]) -> list[Any]:
    """Remove the thoughts before the last user message, as most chat templates do."""
    users = [i for i, turn in enumerate(turns) if _role(turn) == "user"]
    return [
        {**turn, "reasoning_content": ""} if users and i < users[-1] and _role(turn) else turn
        for i, turn in enumerate(turns)
    ]


def _role(turn: Any) -> Any:
    return turn.get("role") if isinstance(turn, Mapping) else None
