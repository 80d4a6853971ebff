"""Refuse a text that is far too long for the context, without encoding it."""

from collections.abc import Iterator, Mapping

from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.core.errors import reading
from prompt_lookup.core.target import Target


def check_length(model: Target, tokenizer: Tokenizer, *fields: object) -> None:
    """Check the total length of some fields, which are texts or lists and mappings of texts."""
    with reading("the text", "give whole characters"):  # JSON can hold a lone surrogate
        text = all_text(fields)
        text.encode()
    tokenizer.check_length(text, model.args.max_position_embeddings)


def all_text(fields: object) -> str:
    return "\n".join(_texts(fields))


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from (key for key in value if isinstance(key, str) and len(key) > 20)
        yield from _texts(list(value.values()))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _texts(inner)
