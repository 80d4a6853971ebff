"""Find flags that conflict, or that need another flag. No flag is ever silently ignored."""

from collections.abc import Mapping
from typing import Any

from prompt_lookup.cli.settings import flag_name

# Each flag on the left needs one of those on the right.
_NEEDS = {
    "edit": "prompt",
    "check": "write",
    "check_timeout": "check",
    "logprobs": "json batch",
    "prompt_cache_size": "prompt_cache",
}
# Each entry is a flag, the reason why it excludes other flags, and those flags.
_EXCLUDES = [
    ("raw", "uses no chat template", "system no_thinking chat_template_config prefill_response"),
    ("json_schema", "decides how the reply begins", "prefill_response"),
    ("distributed", "splits each cache, which then cannot be stored", "prompt_cache"),
    ("distributed", "needs an adapter merged in, as by mlx_lm.fuse", "adapter_path"),
]
# The drafters that each flag works with. FILE.py:CLASS stands for a user's own drafter.
_DRAFTERS = {
    "draft_model": "auto model",
    "remember": "auto",
    "draft_from ngram_max ngram_min": "auto lookup ngram none FILE.py:CLASS",
    "short_tail most_recent": "lookup FILE.py:CLASS",
}


def first_clash(mode: str, given: Mapping[str, Any]) -> str | None:
    """Return the first problem with the flags that were given, if there is one."""

    def among(names: str) -> str:
        return ", ".join(flag_name(name) for name in names.split() if name in given)

    for name, reason, others in _EXCLUDES:
        if among(name) and among(others):
            return f"{among(name)} {reason}: drop {among(others)}"
    for name, needed in _NEEDS.items():
        if among(name) and not among(needed):
            return f"add {' or '.join(map(flag_name, needed.split()))}, or drop {among(name)}"
    drafter = given.get("drafter", "auto")
    drafter = "FILE.py:CLASS" if ".py:" in drafter else drafter
    for names, drafters in _DRAFTERS.items():
        if among(names) and drafter not in drafters.split():
            return f"use --drafter {' or '.join(drafters.split())}, or drop {among(names)}"
    if mode == "prompt" and not among("prompt file"):
        return "give --prompt, --file, --chat, --batch, --serve or --report"
    if stdin_readers(given) > 1:
        return "stdin can be read only once, and --chat reads it: drop a -"
    return None


def input_paths(given: Mapping[str, Any]) -> list[str]:
    """Return the paths of the files that these flags read. A path may be - for stdin."""
    paths = [given.get(name) for name in ("json_schema", "batch", "remember")]
    paths += [path for name in ("file", "draft_from", "edit") for path in given.get(name, ())]
    return [path for path in paths if path]


def stdin_readers(given: Mapping[str, Any]) -> int:
    return [given.get("prompt"), *input_paths(given)].count("-") + given.get("chat", 0)
