"""Build Lark grammars for whole tool calls, in each format that chat/formats.py describes."""

import logging
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from prompt_lookup.chat.formats import ChatFormat
from prompt_lookup.chat.grammars.grammar import compile_grammar
from prompt_lookup.chat.messages import as_json
from prompt_lookup.chat.replies.lark import GAP, ArgumentRules, literal
from prompt_lookup.chat.replies.reply_format import ReplyFormat
from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.core.errors import InputError

_MOST_CALLS = 8  # the most calls in a constrained reply; a small model may never stop by itself
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
_IN_JSON = r"[ \t\n]{0,9}"  # the white space around a call's name and its arguments
_log = logging.getLogger(__name__)


def call_rules(tokenizer: Tokenizer, reply_format: ReplyFormat, lax: bool) -> str:
    """Return Lark that defines `calls`, for a whole reply, and `opened`, for the text after an
    opener.

    With `lax`, a schema that cannot be enforced allows any object, instead of being refused.
    """
    format = reply_format.format
    rules = []
    for i, (name, schema) in enumerate(reply_format.tools.items()):
        try:
            own = _function_rules(tokenizer, format, name, schema, i)
            if lax:
                compile_grammar(f"start: call_{i}\n{own}")
        except InputError:
            if not lax:
                raise
            _log.info(f"The schema of the tool {name} cannot be enforced, so any arguments pass.")
            own = _function_rules(tokenizer, format, name, {"type": "object"}, i)
        rules.append(own)
    rules.append("call: " + " | ".join(f"call_{i}" for i in range(len(reply_format.tools))))

    opener = literal(tokenizer, format.openers[0])
    closer = literal(tokenizer, format.closer)
    one = reply_format.one_call or format.one_call_a_turn
    if format.is_list:
        listed = _several("call", f'"," {GAP}', one and not lax)
        rules.append(f'opened: {GAP} "[" {listed} "]" {closer and f"{GAP} {closer}"}')
    elif format.header:  # the opener ends in the middle of the function's name
        rules.append("opened: call")
    else:
        rules.append(f"opened: {GAP} call {closer and f'{GAP} {closer}'}")
    # Some models write a line break after every call, including the last one.
    rules.append("calls: " + _several(f"{opener} opened {GAP}", "", one or format.is_list))
    return "\n".join(rules)


def _several(item: str, between: str, one: bool) -> str:
    return item if one else f"{item} ({between} {item}){{0,{_MOST_CALLS - 1}}}"


def _function_rules(
    tokenizer: Tokenizer, format: ChatFormat, name: str, schema: Mapping[str, Any] | None, i: int
) -> str:
    """Return Lark that defines `call_i`, for one function."""
    rules = ArgumentRules(tokenizer, {"type": "object", **(schema or _NO_ARGUMENTS)}, f"f{i}")
    style = format.style
    quoted = partial(literal, tokenizer)
    named = as_json(name)
    if format.tags:
        head = quoted(f"<function={name}>") if style == "xml" else named
        call = f"{head} {rules.between_tags(format.tags)}"
    elif style in ("gemma", "python"):
        call = f"{quoted('call:' * (style == 'gemma') + name)} {rules.in_notation(style)}"
    elif style in ("tagged", "list"):
        opening = rf'/\{{{_IN_JSON}"name": ?"{re.escape(name)}"/'
        arguments = rf'(/,{_IN_JSON}"arguments": ?/ {rules.in_notation("json")})'
        call = rf"{opening} {arguments}{'' if rules.needs_arguments else '?'} /{_IN_JSON}\}}/"
    elif style == "channels":  # the channel is named before the function, or after it
        channel = f'({quoted("<|channel|>")} ("commentary" | "analysis"))?'
        kind = f'(" "? {quoted("<|constrain|>")}? ("json" | "JSON"))?'
        call = f"{named} {channel} {kind} {quoted('<|message|>')} {rules.in_notation('json')}"
    else:
        call_id = f"({quoted('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)?" if style == "id-args" else ""
        call = f"{named} {call_id} {quoted('[ARGS]')} {rules.in_notation('json')}"
    return "\n".join([f"call_{i}: {call}", *rules.lines])
