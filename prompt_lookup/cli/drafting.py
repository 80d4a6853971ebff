"""Find the drafter that the flags select."""

from __future__ import annotations

import inspect
import runpy
from collections.abc import Mapping

import prompt_lookup as pl
from prompt_lookup.core.blame import USER_CODE
from prompt_lookup.core.errors import InputError, reading

_OPTIONS = ("n_draft", "ngram_max", "ngram_min", "short_tail", "most_recent")


def find_drafter(
    name: str, flags: Mapping[str, object]
) -> tuple[type[pl.Drafter], dict[str, object]]:
    """Return the class that `--drafter` names, and the given `flags` that apply to it."""
    from prompt_lookup.drafters.factory import BUILT_IN, named_arguments
    from prompt_lookup.extensions.proposals import check_spelling

    if name == "none":
        return pl.Drafter, {}
    if name == "model":
        if not flags.get("draft_model"):
            raise InputError("--drafter model needs a draft model; add --draft-model")
        return pl.ModelDrafter, {"n_draft": flags["n_draft"]}
    kind = BUILT_IN.get(name) or _users_drafter(name)
    options = {
        key: flags[key] for key in _OPTIONS if flags[key] is not None and flags[key] is not False
    }
    check_spelling(kind)
    try:
        inspect.signature(kind).bind(**options, **named_arguments(kind, None, None))
    except TypeError as error:
        raise InputError(
            f"{name} cannot be constructed ({error}); its constructor must accept the flags given, "
            f"and can require only model, tokenizer, {', '.join(_OPTIONS)}"
        ) from None
    if name in BUILT_IN:
        kind(**options)  # the constructor refuses invalid sizes
    return kind, options


def _users_drafter(name: str) -> type[pl.Drafter]:
    if ".py:" not in name:
        raise InputError(
            f"unknown drafter {name}; use auto, lookup, ngram, model, none or FILE.py:CLASS"
        )
    path, _, class_name = name.rpartition(":")
    with reading(path, "name a Python file that defines your drafter"), open(path, "rb"):
        pass
    kind = runpy.run_path(path, run_name=USER_CODE).get(class_name)
    if not (isinstance(kind, type) and issubclass(kind, pl.Drafter)):
        raise InputError(f"{path} has no subclass of Drafter called {class_name}; define one")
    return kind


def source_ids(text: str, tokenizer: pl.Tokenizer) -> list[int]:
    return [token for ids in tokenizer.stretches(text) for token in ids]
