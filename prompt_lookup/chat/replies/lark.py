"""Build Lark for a tool's arguments, in which the keys of an object may come in any order.

llguidance's own rule for JSON requires keys in the schema's order. A model that writes `limit`
before `offset` would lose `offset`. So we write our own rules for objects, and leave only the other
values to llguidance.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from prompt_lookup.chat.formats import GEMMA_QUOTE, OWN_ELEMENT, Tags
from prompt_lookup.chat.grammars.grammar import LAYOUT, Grammar
from prompt_lookup.chat.grammars.schemas import restated
from prompt_lookup.chat.messages import as_json
from prompt_lookup.chat.replies.parameters import (
    ALL_KINDS,
    choices_of,
    flattened,
    kinds_of,
    listed_values,
)
from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.core.errors import InputError

_BITS = 64  # the size of the parameter of an llguidance rule, which records the keys written so far
_SPACE = r"( |\n[ \t]{0,20})?"
GAP = r"/[ \t\n]{1,9}/?"  # the white space that may stand before or after a tag
# llguidance's own string rule allows no escape for a character such as é, although models write
# them.
_HEX = "[0-9a-fA-F]"
_ESCAPE = rf"u([0-9a-cA-CefEF]{_HEX}|[dD][0-7]|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]){_HEX}{{2}}"
_STRING = rf'"([^"\\\x00-\x1f]|\\(["\\\/bfnrt]|{_ESCAPE}))*"'
_PYTHON_STRING = r"""('(\\.|[^'\\])*'|"(\\.|[^"\\])*")"""
_NEEDLESS_ESCAPE = r"/.*\\(u00[2-7]|x[2-7]|\/).*/"  # it could disguise a listed key
_EVERYWHERE = {"type", "$defs", "definitions", "$schema", "$id"}
_OF_AN_OBJECT = {"properties", "required", "additionalProperties", *_EVERYWHERE}
_WORDS = {"boolean": ("true", "false", "True", "False"), "null": ("null", "None")}
# Patterns for keys that the schema does not list. In Gemma's format, a key may contain a colon only
# where no value could begin.
_BARE_KEYS = {"gemma": r"/[^\s{}<:,]([^\n{}<:]|:[\/\\])*:/", "python": r"/[\w.$@-][^\n=()]*=/"}


def literal(tokenizer: Tokenizer, text: str) -> str:
    """Return Lark for exactly this text, in which a control token's name stands for that token."""
    pieces = []
    plain = ""
    for part in re.split(r"(<[^<>\s]+>|\[/?[A-Z_]+\])", text):
        token = tokenizer.vocabulary.get(part, -1)
        if tokenizer.control_name(token):
            pieces += [as_json(plain)] * bool(plain) + [f"<[{token}]>"]
            plain = ""
        else:
            plain += part
    return " ".join(pieces + [as_json(plain)] * bool(plain))


class ArgumentRules:
    """The rules for one function. Each method returns the name of a rule, or an expression."""

    def __init__(self, tokenizer: Tokenizer, schema: Mapping[str, Any], prefix: str) -> None:
        Grammar.json_rule(schema)  # this refuses an invalid schema
        self.lines: list[str] = []
        self._tokenizer = tokenizer
        self._root = restated(schema)
        self._prefix = prefix
        self._count = 0
        self._made: dict[str, str] = {}  # a schema may refer to itself
        self.needs_arguments = bool(flattened(self._root, self._root).get("required"))

    def in_notation(self, style: str) -> str:
        """Return a rule for the arguments as one value, in "json", "gemma" or "python" style."""
        if style == "python":
            return self._object(flattened(self._root, self._root), style, is_call=True)
        return self._value(self._root, style)

    def between_tags(self, tags: Tags) -> str:
        whole = flattened(self._root, self._root)
        before = f"{GAP} {self._literal(tags.before_key)}"
        after = self._literal(tags.after_key)
        if tags.before_value:
            after += f" {GAP} {self._literal(tags.before_value)}"
        pairs = {
            key: f"{before} {as_json(key)} {after} {self._bare(schema, tags)}"
            for key, schema in self._properties(whole).items()
        }
        extra = ""
        if (others := whole.get("additionalProperties", not pairs)) is not False:
            key = self._other_key(r"/[^<>\n]+/", [*map(as_json, pairs)])
            extra = f"{before} {key} {after} {self._bare(others, tags)}"
        end = f"{GAP} {self._literal(tags.end)}"
        return self._any_order(pairs, whole.get("required", ()), extra, "", end)

    def _terminal(self, body: str) -> str:
        self.lines.append(f"{(name := self._name().upper())}: {body}")
        return name

    def _other_key(self, pattern: str, listed: Sequence[str]) -> str:
        return self._terminal(f"{pattern} & ~({' | '.join(listed)})" if listed else pattern)

    def _name(self) -> str:
        self._count += 1
        return f"{self._prefix}_{self._count}"

    def _rule(self, body: str) -> str:
        self.lines.append(f"{(name := self._name())}: {body}")
        return name

    def _literal(self, text: str) -> str:
        return literal(self._tokenizer, text)

    def _properties(self, schema: Mapping[str, Any]) -> dict[str, Any]:
        listed = {key: x for key, x in schema.get("properties", {}).items() if x is not False}
        others = schema.get("additionalProperties", True)
        return listed | {key: others for key in schema.get("required", ()) if key not in listed}

    def _any_order(
        self, pairs: Mapping[str, str], required: Sequence[str], extra: str, comma: str, end: str
    ) -> str:
        """Return a rule for each pair at most once, and then `end`.

        Unlisted keys follow the required ones.
        """
        keys = sorted(pairs, key=lambda key: key not in required)
        n_required = len(set(required))
        if n_required > _BITS:
            raise InputError(f"unsupported schema (over {_BITS} required keys); simplify it")
        pair = self._name()
        rest = self._name()
        has_required = f" %if is_ones([0:{n_required}])" if n_required else ""
        choices = [
            f"{pairs[key]} {rest}::set_bit({i}) %if bit_clear({i})"
            for i, key in enumerate(keys[:_BITS])
        ]
        uncounted = [pairs[key] for key in keys[_BITS:]] + [extra] * bool(extra)
        choices += [f"{each} {rest}::_{has_required}" for each in uncounted]
        if not choices:
            return end
        if not keys:
            return f"({extra} ({comma} {extra})*)? {end}"
        has_room = "" if uncounted else f" %if not(is_ones([0:{len(keys)}]))"
        self.lines.append(f"{pair}::_ : " + "\n | ".join(choices))
        self.lines.append(f"{rest}::_ : {end}{has_required}\n | {comma} {pair}::_{has_room}")
        return self._rule(f"{pair}::0x0" + ("" if n_required else f" | {end}"))

    def _value(self, schema: Any, style: str) -> str:
        schema = flattened(schema, self._root)
        key = style + json.dumps(schema)
        if key not in self._made:
            self._made[key] = name = self._name()
            body = self._in_json(schema) if style == "json" else self._as_literal(schema, style)
            self.lines.append(f"{name}: {body}")
        return self._made[key]

    def _in_json(self, schema: dict[str, Any]) -> str:
        keywords = set(schema)
        kind = schema.get("type")
        if keywords <= _EVERYWHERE and kind == "string":
            return f"/{_STRING}/"
        if keywords <= _EVERYWHERE and (kind is None or isinstance(kind, list)):
            kinds = kind or sorted(ALL_KINDS)
            return " | ".join(self._value({"type": each}, "json") for each in kinds)
        if keywords <= _OF_AN_OBJECT and kinds_of(schema, self._root) == {"object"}:
            return self._object(schema, "json")
        is_array = kind == "array" and keywords <= {"items", "minItems", "maxItems", *_EVERYWHERE}
        if is_array and isinstance(schema.get("items", {}), Mapping):
            return self._array(schema, "json")
        is_choice = keywords - _EVERYWHERE in ({"anyOf"}, {"oneOf"})
        if is_choice and choices_of(schema) and False not in choices_of(schema):
            stated = {"type": kind} if kind else {}
            each = (stated | flattened(choice, self._root) for choice in choices_of(schema))
            return " | ".join(self._value(choice, "json") for choice in each)
        return self._llguidance(schema)

    def _llguidance(self, schema: Mapping[str, Any]) -> str:
        """Return llguidance's rule for part of a schema, including the whole schema if it has a
        `$ref`.
        """
        if '"$ref"' in json.dumps(schema):
            both = json.dumps({**schema, "$defs": {"whole": self._root}})
            schema = json.loads(both.replace('"$ref": "#', '"$ref": "#/$defs/whole'))
        # A value that fits two choices of a oneOf is accepted.
        return "%json " + json.dumps({**schema, "x-guidance": LAYOUT | {"coerce_one_of": True}})

    def _object(self, schema: Mapping[str, Any], style: str, is_call: bool = False) -> str:
        def spellings(key: str) -> str:
            if is_call or style == "gemma":
                return as_json(key + ("=" if is_call else ":"))
            forms = {as_json(key), json.dumps(key), *[repr(key)] * (style == "python")}
            return "(" + " | ".join(as_json(form + ":") for form in sorted(forms)) + ")"

        listed = self._properties(schema)
        pairs = {k: f'{spellings(k)} " "? {self._value(x, style)}' for k, x in listed.items()}
        extra = ""
        others = schema.get("additionalProperties", style == "json" or not pairs)
        if others is not False:
            if is_call or style == "gemma":
                key = _BARE_KEYS[style]
            else:
                key = f"/{_PYTHON_STRING if style == 'python' else _STRING}:/ & ~{_NEEDLESS_ESCAPE}"
            key = self._other_key(key, [*map(spellings, listed)])
            extra = f'{key} " "? {self._value(others, style)}'
        opening, closing = (r"\(", r"\)") if is_call else (r"\{", r"\}")
        ends = f"/,{_SPACE}/", f"/{_SPACE}{closing}/"
        members = self._any_order(pairs, schema.get("required", ()), extra, *ends)
        return f"/{opening}{_SPACE}/ {members}"

    def _array(self, schema: Mapping[str, Any], style: str) -> str:
        item = self._value(schema.get("items", {}), style)
        least = schema.get("minItems", 0)
        most = schema.get("maxItems")
        more = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        items = f"({item} (/,{_SPACE}/ {item}){more}){'' if least else '?'}"
        return rf"/\[{_SPACE}/ {items if most != 0 else ''} /{_SPACE}\]/"

    def _as_literal(self, schema: dict[str, Any], style: str) -> str:
        """Return a rule in Gemma's or Python's notation.

        A string's pattern and length are not enforced.
        """
        if (choices := choices_of(schema)) and "properties" not in schema:
            return " | ".join(self._value(choice, style) for choice in choices)
        quote = self._literal(GEMMA_QUOTE)
        listed = listed_values(schema)
        forms = []
        for kind in sorted(kinds_of(schema, self._root) or ALL_KINDS):
            if kind == "string" and listed:
                for text in (x for x in listed if isinstance(x, str)):
                    in_gemma = [self._literal(GEMMA_QUOTE), as_json(text) * bool(text), quote]
                    in_python = [as_json(repr(text)), "|", as_json(as_json(text))]
                    forms.append(" ".join(in_gemma if style == "gemma" else in_python))
            elif kind == "string" and style == "gemma":
                forms.append(f"{quote} {self._text_until('/(?s:.*)/', GEMMA_QUOTE)}")
            elif kind == "string":
                forms.append(f"/{_PYTHON_STRING}/")
            elif kind in _WORDS:
                forms += map(as_json, _WORDS[kind])
            elif kind in ("array", "object"):
                forms.append((self._array if kind == "array" else self._object)(schema, style))
            else:
                forms.append(self._rule(self._llguidance(schema | {"type": kind})))
        return " | ".join(forms)

    def _bare(self, schema: Any, tags: Tags) -> str:
        """Return a rule for a value and its closing tag.

        A string is unquoted, and other values are JSON.
        """
        schema = flattened(schema, self._root)
        pad = r"/\n/?" * tags.pads
        end = f"{pad} {self._literal(tags.after_value)}"
        real = [flattened(x, self._root) for x in choices_of(schema)]
        real = [choice for choice in real if choice.get("type") != "null"]
        kinds = kinds_of(schema, self._root) or {"string"}
        words = [word for kind in sorted(kinds) for word in _WORDS.get(kind, ())]
        if "string" not in kinds:
            in_python = [as_json(w) for w in words if w.istitle() and not listed_values(schema)]
            return f"{pad} ({' | '.join([self._value(schema, 'json'), *in_python])}) {end}"
        schema = real[0] if len(real) == 1 else schema
        if listed := listed_values(schema):
            texts = [x if isinstance(x, str) else json.dumps(x) for x in listed] + words
            return f"{pad} ({' | '.join(map(as_json, texts))}) {end}"
        text = f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
        if pattern := schema.get("pattern"):
            whole = re.sub(r"^\^|\$$", "", pattern).replace("\\/", "/").replace("/", "\\/")
            before = "(?s:.*)" * (pattern[0] != "^")
            after = "(?s:.*)" * (pattern[-1] != "$")
            text = f"({text} & /{before}(?:{whole}){after}/)"
        text = f"({' | '.join([text, *map(as_json, words)])})"
        return self._text_until(self._padded(text) if tags.pads else text, tags.after_value)

    def _padded(self, text: str) -> str:
        """Allow an optional line break at either end.

        A text that starts with one needs the extra break.
        """
        text = self._terminal(text)
        begun = self._terminal(rf'"\n" {text} | ({text} & ~/\n(?s:.*)/)')
        in_doubt = rf"/(?s:.*)(\n|({'|'.join(OWN_ELEMENT)})(?s:.*))/"
        return rf'({begun} "\n" | ({begun} & ~{in_doubt}))'

    def _text_until(self, text: str, end: str) -> str:
        closing = self._literal(end)
        if closing.startswith("<["):  # ordinary text cannot produce a control token
            return self._rule(f"{self._terminal(text)} {closing}")
        name = self._name()
        whole = self._terminal(f"{text} {closing}")
        self.lines.append(f"{name}[lazy]: {whole}")
        return name
