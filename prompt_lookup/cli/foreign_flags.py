"""Explain what to use in place of each mlx-lm flag that we do not accept."""

_INSTEAD = {
    "--ignore-chat-template": "--raw",
    "--extra-eos-token": "--stop",
    "--verbose": "--quiet to print only the reply",
    "--log-level": "--quiet to print less",
    "--prompt-cache-file": "--prompt-cache DIR, which fills itself",
    "--prompt-cache-bytes": "--cache-memory GB",
    "--max-kv-size": "--context, which refuses a longer text and forgets nothing",
    "--chat-template-args": "--chat-template-config",
    "--chat-template": "a chat_template.jinja in the model's folder",
    "--use-default-chat-template": "a chat_template.jinja in the model's folder, or --raw",
    "--decode-concurrency": "--parallel",
    "--prompt-concurrency": "--parallel",
    "--pipeline": "--distributed",
}
_IN_PYTHON = "--xtc-probability --xtc-threshold --min-tokens-to-keep --prefill-step-size"
_LACKING = "--kv-bits --kv-group-size --quantized-kv-start --quantize-activations -qa --image"
_LACKING += " --trust-remote-code"


def advice_for(flag: str) -> str | None:
    if flag in _INSTEAD:
        return f"{flag} is an mlx-lm flag: use {_INSTEAD[flag]}"
    if flag in _IN_PYTHON.split():
        return f"mlx-lm's {flag} is not supported: drop it, or use prompt_lookup.compat in Python"
    if flag in _LACKING.split():
        return f"mlx-lm's {flag} is not supported: drop it, or use mlx-lm for this"
    return None
