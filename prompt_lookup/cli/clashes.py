"""Flags that make no sense together, or alone. None is ever ignored in silence."""

from prompt_lookup.cli.settings import Settings, spelt

_SAMPLING = (
    "temp top_p top_k min_p repetition_penalty frequency_penalty presence_penalty logit_bias"
)
_TEMPLATE = "no_thinking chat_template_config prefill_response"

# Each of the flags on the left needs one of those on the right.
_NEEDS = {
    "write allow_deletions force check retries": "edit",
    "edit": "prompt",
    "check": "write",
    "check_timeout": "check",
    "output": "batch",
    "logprobs": "json batch",
    "prompt_cache_size": "prompt_cache",
    "cache_memory parallel": "serve batch",
    "host port api_key allowed_origins control_tokens": "serve",
}
# A flag, why it excludes others, and which.
_EXCLUDES = [
    ("raw", "uses no chat template", f"chat system {_TEMPLATE}"),
    ("json_schema", "decides how the reply begins and ends", "prefill_response stop"),
    ("trace", "shows one reply", "serve batch report"),
    ("edit", "shapes the reply itself", "chat raw json_schema stop prefill_response"),
    ("undo", "runs no model", "prompt file chat edit batch serve report"),
    ("serve", "answers requests alone", "prompt file system raw chat edit stop json_schema"),
    ("serve", "answers requests alone", "explain compare json logprobs prefill_response"),
    ("batch", "reads its own requests", "file chat edit serve explain compare"),
    ("report", "chooses its own work", "prompt file system raw chat edit serve batch stop"),
    (
        "report",
        "chooses its own work",
        f"json_schema logprobs prompt_cache {_SAMPLING} {_TEMPLATE}",
    ),
    ("report", "tries each drafter", "drafter n_draft ngram_max ngram_min no_prior remember"),
    ("report", "tries each drafter", "draft_from explain compare"),
    ("distributed", "splits each cache, which then cannot be stored", "prompt_cache"),
    ("distributed", "needs an adapter merged in, as by mlx_lm.fuse", "adapter_path"),
]
# The built-in drafters that some flags work with. A drafter of your own may take the last two.
_DRAFTERS = {
    "draft_model": "auto model",
    "remember": "auto",
    "draft_from ngram_max ngram_min": "auto lookup ngram none",
    "short_tail most_recent": "lookup",
}


def first_clash(args: Settings) -> str | None:
    def given(names: str) -> str:
        return ", ".join(spelt(name) for name in names.split() if name in args.stated)

    for name, reason, others in _EXCLUDES:
        if given(name) and given(others):
            return f"{given(name)} {reason}: drop {given(others)}"
    for names, needed in _NEEDS.items():
        if given(names) and not given(needed):
            return f"add {' or '.join(map(spelt, needed.split()))}, or drop {given(names)}"
    for i, (names, drafters) in enumerate(_DRAFTERS.items()):
        is_own = i >= 2 and ".py:" in args.drafter
        if given(names) and args.drafter not in drafters.split() and not is_own:
            return f"use --drafter {' or '.join(drafters.split())}, or drop {given(names)}"
    if not (given("prompt file") or args.mode):
        return "give --prompt, --file, --chat, --batch, --serve or --report"
    if args.stdin_readers > 1:
        return "stdin can be read only once, and --chat reads it: drop a -"
    return None
