"""Rewrite a JSON schema with only the keywords that llguidance enforces exactly.

Whatever the result allows, the original allows too. Anything that cannot be rewritten is left as it
is, and llguidance then refuses it.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any, NoReturn
from urllib.parse import unquote

from prompt_lookup.core.errors import InputError

# llguidance walks a schema recursively, and a stack overflow there would kill the process.
_DEEPEST = 150
_MOST_LISTED = 1000
_MOST_OTHER_REFS = 30
_MOST_PATTERNS = 100  # the total of patternProperties; llguidance compares every pair of them
_MOST_PARTS = 50_000  # objects, lists and their members
_EXACT = 2**53 - 1  # llguidance stores numbers as floats, which are exact up to this value
_FORMATS = {
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
}
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}
ANNOTATIONS |= {"readOnly", "writeOnly", "contentSchema", "contentEncoding", "contentMediaType"}
ANNOTATIONS |= {"$vocabulary", "discriminator"}
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = {"items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames"}
_NESTED |= {"anyOf", "oneOf", "allOf"}
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_ZOD_EMAIL = r"(?!\.)(?!.*\.\.)"  # forbids leading and doubled dots, as the email format does


def restated(schema: Mapping[str, Any]) -> Any:
    try:
        _check_size(schema)
        return _restate(schema, schema)
    except RecursionError:
        _refuse("it is nested too deeply")
    except (TypeError, AttributeError) as error:
        _refuse(f"a keyword has a value of the wrong kind: {error}")


def _refuse(cause: str) -> NoReturn:
    raise InputError(f"unsupported schema ({cause}); simplify that part of it")


def resolved(ref: str, root: Any) -> Any:
    """Return the target of a `$ref`, or None if it is not a path within this schema."""
    if ref != "#" and not ref.startswith("#/"):
        return None
    for step in unquote(ref).split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        root = {str(i): x for i, x in enumerate(root)} if isinstance(root, list) else root
        root = root.get(step) if isinstance(root, Mapping) else None
    return root


def _check_size(root: Mapping[str, Any]) -> None:
    heights: dict[int, int] = {}
    other_refs: set[str] = set()

    sizes: Counter[str] = Counter()

    def below(value: Any) -> Iterator[Any]:
        sizes["parts"] += len(value)
        if isinstance(value, Mapping) and isinstance(value.get("patternProperties"), Mapping):
            sizes["patterns"] += len(value["patternProperties"])
        if sizes["parts"] > _MOST_PARTS:
            _refuse(f"it has over {_MOST_PARTS:,} parts")
        if sizes["patterns"] > _MOST_PATTERNS:
            _refuse(f"its patternProperties list over {_MOST_PATTERNS} in all")
        yield from value.values() if isinstance(value, Mapping) else value
        if isinstance(value, Mapping) and isinstance(ref := value.get("$ref"), str):
            yield (target := resolved(ref, root))
            if target is None:
                other_refs.add(ref)

    def height(value: Any) -> int:
        if not isinstance(value, Mapping | list):
            return 0
        if id(value) not in heights:
            heights[id(value)] = 0  # a schema may refer to itself
            heights[id(value)] = 1 + max(map(height, below(value)), default=0)
        return heights[id(value)]

    if height(root) > _DEEPEST or len(other_refs) > _MOST_OTHER_REFS:
        _refuse("it is nested too deeply, counting each $ref")


def _restate(schema: Any, root: Any) -> Any:
    if isinstance(schema, list):
        return [_restate(each, root) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    if schema.get("not") in ({}, True):  # zod's way to say "never"
        return False
    new = {key: value for key, value in schema.items() if key not in ANNOTATIONS}
    for key in ("properties", "required", "prefixItems", "allOf"):
        if len(new.get(key) or ()) > _MOST_LISTED:
            _refuse(f"{key} lists over {_MOST_LISTED}")
    if new.get("uniqueItems") is False:
        del new["uniqueItems"]
    if "json-schema.org/draft" not in str(new.get("$schema")):
        new.pop("$schema", None)
    _restate_text(new)
    _restate_numbers(new)
    _restate_names(new, root)
    _restate_choices(new, root)
    for key in new:
        if key in _BY_NAME:
            new[key] = {name: _restate(each, root) for name, each in new[key].items()}
        elif key in _NESTED:
            new[key] = _restate(new[key], root)
    return new


def _restate_text(new: dict[str, Any]) -> None:
    """Drop a `format` that llguidance does not know, since a format is only an annotation."""
    if (form := re.sub(r"^uuid\d$", "uuid", str(new.pop("format", "")))) in _FORMATS:
        new["format"] = form
    if form == "email" and "pattern" in new:
        new["pattern"] = new["pattern"].replace(_ZOD_EMAIL, "")


def _restate_numbers(new: dict[str, Any]) -> None:
    """Clamp bounds, such as those of a 64-bit integer, to the range that is exact in a float."""
    for key in _BOUNDS:
        if isinstance(bound := new.get(key), int | float):
            new[key] = min(bound, _EXACT) if key in _BOUNDS[2:] else max(bound, -_EXACT)

    def check(value: Any) -> None:
        if isinstance(value, Mapping | list):
            for inner in value.values() if isinstance(value, Mapping) else value:
                check(inner)
        elif isinstance(value, int | float) and not abs(value) <= _EXACT:
            _refuse(f"{value!r:.30} is beyond 2**53, and would be rounded; a string would not")

    check([value for key, value in new.items() if key in ("const", "enum", "multipleOf", *_BOUNDS)])


def followed(schema: Any, root: Any) -> Mapping[str, Any]:
    """Return the referenced schema if this one is only a `$ref`, and otherwise this schema."""
    if isinstance(schema, Mapping) and set(schema) - ANNOTATIONS == {"$ref"}:
        schema = resolved(schema["$ref"], root)
    return schema if isinstance(schema, Mapping) else {"unknown": schema}


def _restate_names(new: dict[str, Any], root: Any) -> None:
    """Rewrite `propertyNames`, which may allow any string, some listed strings, or a pattern."""
    if "propertyNames" not in new:
        return
    names = followed(new["propertyNames"], root)
    rules = set(names) - ANNOTATIONS - {"type", "format"}
    values = new.get("additionalProperties", True)
    is_plain = not {*_BY_NAME[:2]} & {*new}
    if is_plain and rules in ({"enum"}, {"const"}):
        listed = names.get("enum") or [names["const"]]
        new.update(properties=dict.fromkeys(listed, values), additionalProperties=False)
    elif is_plain and rules == {"pattern"}:
        new.update(patternProperties={names["pattern"]: values}, additionalProperties=False)
    elif rules and new["propertyNames"] is not True:
        return
    del new["propertyNames"]


def _restate_choices(new: dict[str, Any], root: Any) -> None:
    # Pydantic's Decimal is a number, or a string whose pattern uses lookahead. We keep only the
    # number.
    choices = [followed(choice, root) for choice in new.get("anyOf", ())]
    if any(choice.get("type") == "number" for choice in choices):
        pairs = zip(new["anyOf"], choices, strict=True)
        new["anyOf"] = [old for old, choice in pairs if "(?!" not in choice.get("pattern", "")]

    # `oneOf` is equivalent to `anyOf` when a required key has a different value in each choice.
    choices = [followed(choice, root) for choice in new.get("oneOf", ())]
    if "anyOf" in new or not choices or any(x.get("type") != "object" for x in choices):
        return
    for key in choices[0].get("properties", ()):
        tags = [followed(choice.get("properties", {}).get(key), root) for choice in choices]
        values = [[tag["const"]] if "const" in tag else tag.get("enum", []) for tag in tags]
        if all(values) and not any(x in b for a, b in combinations(values, 2) for x in a):
            new["anyOf"] = [
                old if key in choice.get("required", ()) else {"allOf": [old, {"required": [key]}]}
                for old, choice in zip(new.pop("oneOf"), choices, strict=True)
            ]
            return
