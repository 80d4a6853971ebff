"""The drafter that the flags ask for."""

from __future__ import annotations

import inspect
import runpy
from argparse import Namespace
from typing import Any

import prompt_lookup as pl
from prompt_lookup.cli.command import USER_CODE
from prompt_lookup.cli.settings import Settings
from prompt_lookup.core.errors import InputError, reading

_BUILT_IN = {"auto": "AutoDrafter", "lookup": "PromptLookup", "ngram": "NgramDrafter"}
_OPTIONS = ("n_draft", "ngram_max", "ngram_min", "short_tail", "most_recent")


def find_drafter(name: str, args: Namespace | Settings) -> tuple[Any, dict[str, Any]]:
    """The class that `--drafter` names, and the options among `args` that were given for it."""
    from prompt_lookup.core.proposals import check_spelling

    if name == "none":
        return pl.Drafter, {}
    if name == "model":
        if not getattr(args, "draft_model", None):
            raise InputError("the drafter model has no model to ask; give it --draft-model")
        return pl.ModelDrafter, {"n_draft": args.n_draft}
    kind = getattr(pl, _BUILT_IN[name]) if name in _BUILT_IN else _users_drafter(name)
    options = {key: getattr(args, key) for key in _OPTIONS if getattr(args, key, None) is not None}
    check_spelling(kind)
    try:
        inspect.signature(kind).bind(**options)
    except TypeError as error:
        raise InputError(f"{name} cannot be made with these flags ({error}); change them") from None
    if name in _BUILT_IN:
        kind(**options)  # it refuses sizes that make no sense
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
