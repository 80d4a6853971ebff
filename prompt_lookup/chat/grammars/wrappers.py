"""Find the schema inside the many wrappers that people and clients use.

JSON Schema ignores a keyword that it does not know. So a wrapper that was mistaken for the schema
would silently allow any reply.
"""

import json
from collections.abc import Mapping
from typing import Any

from prompt_lookup.chat.grammars.schemas import ANNOTATIONS
from prompt_lookup.core.errors import InputError, reading

# The fields of a request that may hold a schema: OpenAI's, llama.cpp's and ours, and vLLM's two.
SCHEMA_FIELDS = ("response_format", "json_schema", "structured_outputs", "guided_json")
_WRAPPERS = (*SCHEMA_FIELDS, "schema", "json", "function", "parameters", "input_schema")
_KINDS_OF_WRAPPER = ("json_schema", "json_object", "function")
_KEYWORDS = frozenset(
    """type enum const $ref allOf anyOf oneOf not if properties patternProperties required
    additionalProperties unevaluatedProperties propertyNames minProperties maxProperties
    dependencies dependentRequired dependentSchemas items prefixItems unevaluatedItems contains
    minItems maxItems uniqueItems minLength maxLength pattern format minimum maximum
    exclusiveMinimum exclusiveMaximum multipleOf""".split()  # noqa: SIM905
)


def unwrapped(given: Any) -> Any:
    """Return the schema inside any wrapper, such as OpenAI's {"name": ..., "schema": ...}."""
    while isinstance(given, Mapping):
        inner = [given[key] for key in _WRAPPERS if given.get(key) is not None]
        if given.keys() & _KEYWORDS and given.get("type") not in _KINDS_OF_WRAPPER:
            if given.get("schema") or given.get("json_schema"):
                raise InputError("the schema has both keywords and an inner schema; give only one")
            break
        if inner:
            given = inner[0]
        elif given.get("type") == "json_object":
            return {"type": "object"}
        elif unknown := [key for key in given if key not in ANNOTATIONS and str(key)[:1] != "$"]:
            raise InputError(
                f"the schema has {unknown[0]!r:.40} and nothing that says what to allow; give a "
                'JSON schema, such as {"type": "object", "properties": {...}}'
            )
        else:
            break
    return given


def schema_among(fields: Mapping[str, Any]) -> Any:
    """Return the schema that a request's fields ask for, or None."""
    found: list[Any] = []
    for name in SCHEMA_FIELDS:
        given = fields.get(name)
        if given is None or (name == "response_format" and _asks_for_text(given)):
            continue
        if isinstance(given := unwrapped(given), str):
            with reading(name, "give a JSON schema"):
                given = unwrapped(json.loads(given))
        if given is None or (found and given != found[0]):
            raise InputError(f"{name} is empty, or is a second schema; give just one")
        found.append(given)
    return found[0] if found else None


def _asks_for_text(form: Any) -> bool:
    kinds = "text", "json_object", "json_schema"
    if not isinstance(form, Mapping) or form.get("type") not in kinds:
        raise InputError(f"response_format needs a type, one of {', '.join(kinds)}; give it one")
    return form["type"] == "text" and not any(map(form.get, _WRAPPERS))
