"""Read the parameters of a tool's schema, through any `$ref`, `allOf`, `anyOf` and `oneOf`."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from prompt_lookup.chat.grammars.schemas import followed, resolved

_DEEPEST = 8  # a schema may refer to itself
_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_KINDS |= {dict: "object", list: "array"}
ALL_KINDS = frozenset(_KINDS.values()) - {"integer"}
_OF_A_STRING = {"pattern", "minLength", "maxLength", "format"}


def flattened(schema: Any, root: Any, depth: int = 0) -> dict[str, Any]:
    """Return the schema with its `$ref` and `allOf` merged into it, if their keywords do not
    conflict.
    """
    own = {} if schema is True else dict(followed(schema, root))
    if depth > _DEEPEST:
        return own
    merged = {key: value for key, value in own.items() if key not in ("allOf", "$ref")}
    parts = [*own.get("allOf", ()), *([resolved(own["$ref"], root)] if "$ref" in own else ())]
    for part in parts:
        for key, value in flattened(part, root, depth + 1).items():
            if key == "required":
                merged[key] = [*merged.get(key, ()), *value]
            elif key == "properties" and not value.keys() & merged.get(key, {}).keys():
                merged[key] = merged.get(key, {}) | value
            elif merged.setdefault(key, value) != value and key not in ("title", "description"):
                return own
    return merged


def choices_of(schema: Mapping[str, Any]) -> list[Any]:
    return [*schema.get("anyOf", ()), *schema.get("oneOf", ())]


def listed_values(schema: Mapping[str, Any]) -> list[Any]:
    return schema.get("enum", [schema["const"]] if "const" in schema else [])


def kind_of(value: object) -> str:
    return _KINDS[type(value)]


def kinds_of(schema: Any, root: Any, depth: int = 0) -> set[str]:
    """Return the JSON types that the schema allows, or an empty set if it does not say."""
    schema = flattened(schema, root)
    if listed := listed_values(schema):
        return set(map(kind_of, listed))
    if stated := schema.get("type"):
        return {stated} if isinstance(stated, str) else set(stated)
    if "properties" in schema or "items" in schema:
        return {"array" if "items" in schema else "object"}
    if schema.keys() & _OF_A_STRING:
        return {"string"}
    if depth >= _DEEPEST // 2:
        return set()
    either = [kinds_of(choice, root, depth + 1) for choice in choices_of(schema)]
    both = [kinds_of(part, root, depth + 1) for part in schema.get("allOf", ())]
    return set().union(*both, *(either if all(either) else ()))


class ParameterKinds:
    """The types that each parameter may have, across all of the schema's choices."""

    def __init__(self, root: Any) -> None:
        self._listed: dict[str, set[str]] = {}
        self._others: set[str] = set()
        with suppress(TypeError, AttributeError):  # a malformed schema gives no types
            whole = flattened(root or {}, root)
            for part in (whole, *choices_of(whole), *whole.get("allOf", ())):
                for name, schema in (flattened(part, root).get("properties") or {}).items():
                    self._listed.setdefault(name, set()).update(kinds_of(schema, root))
            others = [*whole.get("patternProperties", {}).values()]
            for schema in (*others, whole.get("additionalProperties") or {}):
                self._others |= kinds_of(schema, root)

    def of(self, name: str) -> set[str]:
        return self._listed.get(name, self._others) or set(ALL_KINDS)
