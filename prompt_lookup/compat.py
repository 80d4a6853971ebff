"""mlx-lm's `generate` and `stream_generate`, with prompt lookup. Only the import changes:

from prompt_lookup.compat import generate, stream_generate
"""

import logging
from collections.abc import Generator
from functools import cache
from time import perf_counter
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from prompt_lookup.core.errors import require
from prompt_lookup.runners.load import check_mlx_lm_objects
from prompt_lookup.runners.mlx_lm.version import REMEDY, unsupported_version

require("prompt_lookup.compat", "mlx-lm", "mlx_lm")

import mlx_lm  # noqa: E402
from mlx_lm.generate import GenerationResponse, generation_stream, wired_limit  # noqa: E402
from mlx_lm.tokenizer_utils import TokenizerWrapper  # noqa: E402

__all__ = ["GenerationResponse", "generate", "stream_generate"]
_log = logging.getLogger(__name__)


def stream_generate(
    model: Any,
    tokenizer: Any,
    prompt: str | mx.array | list[int],
    max_tokens: int = 256,
    draft_model: Any = None,
    stream: Any = generation_stream,
    **kwargs: Any,
) -> Generator[GenerationResponse, None, None]:
    """Yield a response for each token, as `mlx_lm.stream_generate` does."""
    check_mlx_lm_objects(model, tokenizer, "prompt_lookup.compat")
    # mlx-lm cannot run the result of `load_draft_model`. Its reply is the same without that.
    their_draft_model = draft_model if isinstance(draft_model, nn.Module) else None
    theirs = {"max_tokens": max_tokens, "draft_model": their_draft_model, **kwargs}
    if stream is not generation_stream:  # older versions of mlx-lm have no `stream` argument
        theirs["stream"] = stream
    if installed := unsupported_version():
        _note_once(f"{installed} generates this without drafts. To use drafts, run: {REMEDY}.")
        yield from mlx_lm.stream_generate(model, tokenizer, prompt, **theirs)
        return
    from prompt_lookup.runners.mlx_lm.drop_in import obstacle, token_steps

    if not isinstance(tokenizer, TokenizerWrapper):
        tokenizer = TokenizerWrapper(tokenizer)
    if isinstance(prompt, str):
        has_bos = tokenizer.bos_token is not None and prompt.startswith(tokenizer.bos_token)
        prompt = tokenizer.encode(prompt, add_special_tokens=not has_bos)
    ids: Any = mx.array(prompt).tolist()
    cause = obstacle(model, tokenizer, draft_model, kwargs)
    if cause or not (ids and max_tokens):  # mlx-lm raises the error for an empty prompt or limit
        if cause:
            _note_once(f"{cause} cannot be used with drafts, so mlx-lm generates this.")
        yield from mlx_lm.stream_generate(model, tokenizer, prompt, **theirs)
        return

    detokenizer = tokenizer.detokenizer
    steps = token_steps(model, tokenizer, ids, max_tokens, draft_model, stream, kwargs)
    began = perf_counter()
    with wired_limit(model, [stream]):
        for n, (token, logprobs, from_draft) in enumerate(steps, 1):
            if n == 1:
                prompt_speed = len(ids) / (perf_counter() - began)
                began = perf_counter()
            is_eos = token in tokenizer.eos_token_ids
            reason = "stop" if is_eos else "length" if n == max_tokens else None
            if not is_eos:
                detokenizer.add_token(token)
            if reason:
                detokenizer.finalize()
            yield GenerationResponse(
                text=detokenizer.last_segment,
                token=token,
                logprobs=logprobs,
                from_draft=from_draft,
                prompt_tokens=len(ids),
                prompt_tps=prompt_speed,
                generation_tokens=n,
                generation_tps=n / (perf_counter() - began),
                peak_memory=mx.get_peak_memory() / 1e9,
                finish_reason=reason,
            )


def generate(
    model: Any, tokenizer: Any, prompt: str | list[int], verbose: bool = False, **kwargs: Any
) -> str:
    """Return the whole text, as `mlx_lm.generate` does.

    The verbose output also matches mlx-lm's.
    """

    def show(text: str, end: str = "\n") -> None:
        if verbose:
            print(text, end=end, flush=True)  # noqa: T201

    show(rule := "=" * 10)
    parts = []
    for last in stream_generate(model, tokenizer, prompt, **kwargs):
        parts.append(last.text)
        show(last.text, end="")
    show(f"\n{rule}")
    if not any(parts):
        show("No text generated for this prompt")
        return ""
    show(f"Prompt: {last.prompt_tokens} tokens, {last.prompt_tps:.3f} tokens-per-sec")
    show(f"Generation: {last.generation_tokens} tokens, {last.generation_tps:.3f} tokens-per-sec")
    show(f"Peak memory: {last.peak_memory:.3f} GB")
    return "".join(parts)


@cache
def _note_once(message: str) -> None:
    _log.warning(message)
