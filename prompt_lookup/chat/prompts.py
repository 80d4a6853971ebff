"""Encode a user's text as a prompt."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from prompt_lookup.chat.formats import TAGGED
from prompt_lookup.chat.lengths import check_length
from prompt_lookup.chat.replies.reply_format import ReplyFormat
from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.core.errors import ContextFullError
from prompt_lookup.core.runner import Runner
from prompt_lookup.core.target import Target, common_prefix

_ANOTHER_TURN = {"role": "user", "content": "\N{SNOWMAN}"}
_SHORTEST_SHARED = 64  # tokens; a shorter system prompt is not worth a checkpoint


class Prompt(NamedTuple):
    ids: list[int]
    checkpoints: tuple[int, ...] = ()  # lengths of the prefixes that later prompts may share
    reply_format: ReplyFormat | None = None  # None for a raw prompt
    banned: tuple[int, ...] = ()  # tokens that the reply must not contain
    continues: bool = False  # the reply continues the prompt's text, so a leading space matters


def raw_prompt(model: Target, tokenizer: Tokenizer, text: str) -> Prompt:
    check_length(model, tokenizer, text)
    return Prompt(tokenizer.encode(text), continues=True)


def chat_prompt(
    model: Target,
    tokenizer: Tokenizer,
    turns: str | Sequence[Any],
    system: str | None = None,
    *,
    tools: Sequence[Mapping[str, Any]] = (),
    prefix: str = "",
    options: Mapping[str, Any] | None = None,
    holds_calls: bool = False,
) -> Prompt:
    """Encode a conversation. The arguments are those of `Tokenizer.encode_chat`.

    With `holds_calls`, a model whose own call format we cannot enforce is told to use one that we
    can.
    """
    context = model.args.max_position_embeddings
    if not isinstance(turns, str) and len(turns) >= context:
        raise ContextFullError(f"over {len(turns):,}", context)
    check_length(model, tokenizer, _without_old_thoughts(turns), system, tools, prefix, options)
    options = dict(options or {})
    format = tokenizer.format_of_calls if tools else tokenizer.format
    if holds_calls and format and format.parser:
        format = None
    ids = tokenizer.encode_in_format(turns, system, tools, prefix, options, format)
    reply_format = ReplyFormat(format or TAGGED, in_answer=bool(prefix))
    prompt = _with_thought_settled(tokenizer, ids, reply_format, options.get("enable_thinking"))
    prompt = prompt._replace(continues=bool(prefix))
    if not Runner.of(model).traits.needs_checkpoints:
        return prompt

    def shared_with(other: list[Any]) -> int:
        return common_prefix(
            ids, tokenizer.encode_in_format(other, system, tools, "", options, format)
        )

    # To find where the system prompt and tools end, compare with another conversation that shares
    # them.
    roles = [] if isinstance(turns, str) else [*map(_role, turns)]
    opening = next((i for i, role in enumerate(roles) if role != "system"), 0)
    places = [shared_with([*turns[:opening], _ANOTHER_TURN])]
    if "tool" in roles[-1:]:  # the next user turn may drop the thoughts since the previous one
        places.append(shared_with([*turns, {"role": "assistant", "content": "."}, _ANOTHER_TURN]))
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


def _without_old_thoughts(turns: Any) -> Any:
    """Remove the thoughts before the last user message, as most chat templates do."""
    if isinstance(turns, str):
        return turns
    users = [i for i, turn in enumerate(turns) if _role(turn) == "user"]
    return [
        {**turn, "reasoning_content": ""} if users and i < users[-1] and _role(turn) else turn
        for i, turn in enumerate(turns)
    ]


def _role(turn: Any) -> Any:
    return turn.get("role") if isinstance(turn, Mapping) else None
