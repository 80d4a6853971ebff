"""Find flags that conflict, or that need another flag. No flag is ever silently ignored."""

from collections.abc import Mapping
from typing import Any

from prompt_lookup.cli.settings import flag_name

# Each flag on the left needs one of those on the right. FILE.py:CLASS is a user's own drafter.
_NEEDS = {
    "--edit": ["--prompt"],
    "--check": ["--write"],
    "--check-timeout": ["--check"],
    "--logprobs": ["--json", "--batch"],
    "--prompt-cache-size": ["--prompt-cache"],
    "--remember": ["--drafter auto"],
    "--draft-model": ["--drafter auto", "--drafter model"],
    "--short-tail": ["--drafter lookup", "--drafter FILE.py:CLASS"],
    "--most-recent": ["--drafter lookup", "--drafter FILE.py:CLASS"],
}
# Each entry is a flag, the reason why it excludes other flags, and those flags.
_EXCLUDES = [
    ("--raw", "uses no chat template", ["--system", "--prefill-response"]),
    ("--raw", "uses no chat template", ["--no-thinking", "--chat-template-config"]),
    ("--json-schema", "decides how the reply begins", ["--prefill-response"]),
    ("--drafter model", "looks nothing up", ["--draft-from", "--ngram-max", "--ngram-min"]),
    ("--distributed", "splits each cache, which then cannot be stored", ["--prompt-cache"]),
    ("--distributed", "needs an adapter merged in, as by mlx_lm.fuse", ["--adapter-path"]),
]


def first_clash(mode: str, given: Mapping[str, Any]) -> str | None:
    """Return the first problem with the flags that were given, if there is one."""
    drafter = given.get("drafter", "auto")
    drafter = "FILE.py:CLASS" if ".py:" in drafter else drafter
    flags = {*map(flag_name, given), f"--drafter {drafter}"}
    for flag, reason, excluded in _EXCLUDES:
        if flag in flags and (found := flags.intersection(excluded)):
            return f"{flag} {reason}: drop {', '.join(sorted(found))}"
    for flag, needed in _NEEDS.items():
        if flag in flags and flags.isdisjoint(needed):
            return f"add {' or '.join(needed)}, or drop {flag}"
    if mode == "prompt" and flags.isdisjoint(["--prompt", "--file"]):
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
