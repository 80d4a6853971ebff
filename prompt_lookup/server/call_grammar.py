"""Hold tool calls to their schemas, in each of the ways that models spell them.

tagged    <tool_call>{"name": "f", "arguments": {...}}</tool_call>
xml       <tool_call><function=f><parameter=x>...</parameter></function></tool_call>
list      [TOOL_CALLS][{"name": "f", "arguments": {...}}]
id-args   [TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{...}
args      [TOOL_CALLS]f[ARGS]{...}
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from prompt_lookup import Grammar, InputError, Target, Tokenizer
from prompt_lookup.grammars.grammar import GrammarState, compile_grammar
from prompt_lookup.server.bodies import Function
from prompt_lookup.server.calls import THOUGHTS, is_text, openers, parameters_of

_MOST_CALLS = 8  # that one reply is made to hold; a small model may never stop by itself
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
_GAP = r"[ \n]{0,9}"  # the white space that may stand between the parts of a call
_TAIL = 32  # bytes of text that are enough to find any marker


def _marker(tokenizer: Tokenizer, name: str) -> str:
    token = tokenizer.vocabulary.get(name, -1)
    return f"<[{token}]>" if tokenizer.control_name(token) else json.dumps(name)


def _several(item: str, between: str, one: bool) -> str:
    return item if one else f"{item} ({between} {item}){{0,{_MOST_CALLS - 1}}}"


def call_rules(tokenizer: Tokenizer, functions: Sequence[Function], one: bool, lax: bool) -> str:
    """Lark that defines `calls`, which is a whole reply, and `opened`, which follows an opener.

    With `lax`, a schema that cannot be enforced gives way to any object, and is not refused.
    """
    style, rules = tokenizer.call_style, []
    for i, function in enumerate(functions):
        try:
            own = _function_rules(tokenizer, function, i)
            if lax:
                compile_grammar(f"start: call_{i}\n{own}")
        except InputError:
            if not lax:
                raise
            own = _function_rules(
                tokenizer, Function(name=function.name, parameters={"type": "object"}), i
            )
        rules.append(own)
    rules.append("call: " + " | ".join(f"call_{i}" for i in range(len(functions))))
    if style in ("tagged", "xml"):
        opening, closing = _marker(tokenizer, "<tool_call>"), _marker(tokenizer, "</tool_call>")
        rules.append(rf"opened: /\n?/ call /\n?/ {closing}")
        rules.append("calls: " + _several(f"{opening} opened", r'"\n"', one))
    elif style == "list":
        rules.append('opened: " "? "[" ' + _several("call", "/, ?/", one and not lax) + ' "]"')
        rules.append(f"calls: {_marker(tokenizer, '[TOOL_CALLS]')} opened")
    else:
        rules.append("opened: call")
        rules.append("calls: " + _several(f"{_marker(tokenizer, '[TOOL_CALLS]')} opened", "", one))
    return "\n".join(rules)


def _function_rules(tokenizer: Tokenizer, function: Function, i: int) -> str:
    """Lark that defines `call_i`."""
    style, schema = (
        tokenizer.call_style,
        {"type": "object"} | (function.parameters or _NO_ARGUMENTS),
    )
    if style == "xml":
        return _xml_rules(function.name, schema, i)
    if style in ("tagged", "list"):
        name = re.escape(function.name)
        opening = rf'/ ?\{{{_GAP}"name": ?"{name}",{_GAP}"arguments": ?/'
        call = rf"{opening} arguments_{i} /{_GAP}\}}/"
    else:
        has_id = style == "id-args"
        call_id = f"({_marker(tokenizer, '[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)?" if has_id else ""
        name = json.dumps(function.name, ensure_ascii=False)
        call = f"{name} {call_id} {_marker(tokenizer, '[ARGS]')} arguments_{i}"
    return f"call_{i}: {call}\narguments_{i}: {Grammar.json_rule(schema)}"


def _xml_rules(name: str, schema: dict[str, Any], i: int) -> str:
    """A string is written as it is, and any other value as JSON."""
    Grammar.json_rule(schema)  # this refuses a schema that makes no sense
    rules, sequence, end = [], [], json.dumps("\n</parameter>")
    shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    for j, (key, value) in enumerate(parameters_of(schema).items()):
        rule, listed = (
            f"value_{i}_{j}",
            value.get("enum", [value["const"]] if "const" in value else []),
        )
        if not is_text(value):
            rules += [
                f"{rule}: json_{i}_{j} {end}",
                f"json_{i}_{j}: {Grammar.json_rule(shared | value)}",
            ]
        elif listed:
            spelt = (json.dumps(x if isinstance(x, str) else json.dumps(x)) for x in listed)
            rules.append(f"{rule}: ({' | '.join(spelt)}) {end}")
        else:
            text = f"/(?s:.{{{value.get('minLength', 0)},{value.get('maxLength', '')}}})/"
            if pattern := value.get("pattern"):
                whole = re.sub(r"^\^|\$$", "", pattern).replace("\\/", "/").replace("/", "\\/")
                before, after = pattern[0] != "^", pattern[-1] != "$"
                text = f"({text} & /{'(?s:.*)' * before}(?:{whole}){'(?s:.*)' * after}/)"
            rules += [f"{rule}[lazy]: TEXT_{i}_{j}", f"TEXT_{i}_{j}: {text} {end}"]
        opening = json.dumps(f"\n<parameter={key}>\n", ensure_ascii=False)
        sequence.append(f"({opening} {rule})" + "?" * (key not in schema.get("required", ())))
    if not sequence and schema.get("additionalProperties") is not False:
        sequence.append(rf"(/\n<parameter=[^>\n]+>\n/ any_{i})*")
        rules.append(f"any_{i}[lazy]: /(?s:.*)/ {end}")
    opening, closing = (
        json.dumps(f"<function={name}>", ensure_ascii=False),
        json.dumps("\n</function>"),
    )
    return "\n".join([f"call_{i}: {opening} {' '.join(sequence)} {closing}", *rules])


class OnceOpened:
    """A constraint that leaves the model free until it opens a call, and again once that ends."""

    def __init__(self, tokenizer: Tokenizer, rules: str, is_thinking: bool) -> None:
        self.tokenizer, self.is_thinking = tokenizer, is_thinking
        # For each opener: the grammar of the call, and how much of the opener is a part of that.
        self.grammars = {
            opener.encode(): (Grammar(tokenizer, lark=f"start: {start}\n{rules}"), own.encode())
            for opener in openers(tokenizer.call_style)
            for start, own in [("call", opener) if opener == "<function=" else ("opened", "")]
        }

    def start(self, model: Target) -> "_Watcher":
        return _Watcher(
            self, model, _Position(thought_end=b"</think>" if self.is_thinking else b"")
        )


@dataclass(frozen=True)
class _Position:
    """Where a reply stands after some token."""

    tail: bytes = b""  # its last bytes since any marker
    has_begun: bool = False  # it is too late for a thought to open
    thought_end: bytes = b""  # the marker that ends the thought that it is in
    call: GrammarState | None = None  # the call that it is in


class _Watcher:
    """The state of `OnceOpened` in one reply. A `path` is some guesses beyond the reply's end."""

    def __init__(self, owner: OnceOpened, model: Target, place: _Position) -> None:
        self._owner, self._model = owner, model
        self._places: dict[tuple[int, ...], _Position] = {(): place}

    def __deepcopy__(self, memo: object) -> "_Watcher":
        return _Watcher(self._owner, self._model, self._places[()])

    def masked(self, logits: np.ndarray, path: Sequence[int]) -> np.ndarray:
        call = self._after(tuple(path)).call
        return call.masked(logits, ()) if call else logits

    def advance(self, tokens: Sequence[int]) -> None:
        self._places = {(): self._after(tuple(tokens))}

    def allows(self, path: tuple[int, ...]) -> bool:
        call = self._after(path[:-1]).call
        return not call or call.allows(path[-1:])

    def forced(self, path: tuple[int, ...]) -> list[int]:
        call = self._after(path).call
        return call.forced(()) if call else []

    def _after(self, path: tuple[int, ...]) -> _Position:
        if path not in self._places:
            self._places[path] = self._next(self._after(path[:-1]), path[-1])
        return self._places[path]

    def _next(self, place: _Position, token: int) -> _Position:
        if place.call:
            call = place.call.after([token])
            return _Position(has_begun=True, call=None if call.is_complete else call)
        tokenizer = self._owner.tokenizer
        tail = place.tail + tokenizer.spelling(token)
        if not (place.has_begun or place.thought_end):
            tail = tail.lstrip()
            for opening, end in THOUGHTS.items():
                if tail.startswith(opening.encode()):
                    place = replace(place, thought_end=end.encode())
                elif opening.encode().startswith(tail):
                    return replace(place, tail=tail)
        if place.thought_end:
            if place.thought_end not in tail:
                return replace(place, tail=tail[-_TAIL:])
            tail = tail.partition(place.thought_end)[2]
        for opener, (grammar, own) in self._owner.grammars.items():
            if opener in tail:
                # The opener's token may run on into the call. If no call can begin so, it is prose.
                tail = tail.partition(opener)[2]
                with suppress(InputError):
                    call = grammar.start(self._model).after_bytes(own + tail)
                    return _Position(has_begun=True, call=None if call.is_complete else call)
        return _Position(tail[-_TAIL:], has_begun=True)
