"""What a tool's schema says of its parameters, through any `$ref`, `allOf`, `anyOf` and `oneOf`."""

from collections.abc import Mapping
from typing import Any

from prompt_lookup.chat.grammars.schemas import followed, resolved

_DEEPEST = 8  # a schema may refer to itself
_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_KINDS |= {dict: "object", list: "array"}


def flattened(schema: Any, root: Any, depth: int = 0) -> dict[str, Any]:
    """The schema with its `$ref` and `allOf` merged into it, if their keywords do not clash."""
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
    """The JSON types that it allows, or none if it does not say."""
    schema = flattened(schema, root)
    if listed := listed_values(schema):
        return set(map(kind_of, listed))
    if stated := schema.get("type"):
        return {stated} if isinstance(stated, str) else set(stated)
    if "properties" in schema or "items" in schema:
        return {"array" if "items" in schema else "object"}
    inner = [*choices_of(schema), *schema.get("allOf", ())] if depth < _DEEPEST // 2 else []
    return {kind for each in inner for kind in kinds_of(each, root, depth + 1)}


def parameter_kinds(root: Any) -> dict[str, set[str]]:
    """For each parameter, in whichever of the schema's alternatives it stands."""
    found: dict[str, set[str]] = {}
    try:
        whole = flattened(root or {}, root)
        for part in (whole, *choices_of(whole), *whole.get("allOf", ())):
            for name, schema in (flattened(part, root).get("properties") or {}).items():
                found.setdefault(name, set()).update(kinds_of(schema, root))
    except (TypeError, AttributeError):  # the schema is malformed, so its values are text
        pass
    return found
