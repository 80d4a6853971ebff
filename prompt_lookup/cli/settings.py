"""What the flags said. Nothing changes it after parsing; docs/reference.md explains each flag."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from prompt_lookup.core.ranges import PENALTIES, SAMPLING

MAX_TOKENS, PARALLEL, CACHE_GB, PROMPT_CACHE_GB = 4096, 4, 2.0, 10.0
CHECK_SECONDS = 600
RETRY_TEMP = 0.7  # a greedy reply would only come again

# Stored work is reused only under the same settings. A new setting counts, unless it is named here.
_CHANGE_NO_REPLY = """
    chat edit write allow_deletions force undo check check_timeout retries batch output report
    prompt_cache prompt_cache_size drafter n_draft ngram_max ngram_min short_tail most_recent
    no_prior draft_from draft_model remember color explain trace compare json quiet serve host port
    api_key allowed_origins cache_memory parallel
"""
_COUNT_BY_THEIR_CONTENT = "model adapter_path prompt file json_schema"
# These change a reply, but not the keys and values of a given text.
_COME_AFTER_THE_CACHE = """
    system raw no_thinking chat_template_config prefill_response context max_tokens temp top_p top_k
    min_p repetition_penalty seed frequency_penalty presence_penalty logit_bias logprobs stop
    control_tokens
"""


@dataclass(frozen=True)
class Settings:
    # Input.
    prompt: str | None
    file: tuple[str, ...]
    system: str | None
    raw: bool
    no_thinking: bool
    chat_template_config: dict[str, Any] | None
    prefill_response: str | None
    chat: bool
    edit: tuple[str, ...]
    write: bool
    allow_deletions: bool
    force: bool
    undo: str | None  # a file, or "" for any
    check: str | None
    check_timeout: float | None
    retries: int | None
    batch: str | None
    output: str | None
    report: bool
    # The model.
    model: str | None
    adapter_path: str | None
    dtype: str | None
    pure_mlx: bool
    distributed: bool
    context: int | None
    prompt_cache: str | None
    prompt_cache_size: float | None
    # Sampling.
    max_tokens: int | None
    temp: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    seed: int | None  # None only for --serve and --batch, which draw one for each request
    frequency_penalty: float
    presence_penalty: float
    logit_bias: tuple[dict[str, float], ...]
    logprobs: int | None
    stop: tuple[str, ...]
    json_schema: str | None
    # Drafting.
    drafter: str
    n_draft: int | None
    ngram_max: int | None
    ngram_min: int | None
    short_tail: bool | None
    most_recent: bool | None
    no_prior: bool
    draft_from: tuple[str, ...]
    draft_model: str | None
    remember: str | None
    # Output.
    color: bool
    explain: bool
    trace: str | None
    compare: bool
    json: bool
    quiet: bool
    # The server.
    serve: bool
    host: str | None
    port: int | None
    api_key: str | None
    allowed_origins: tuple[str, ...]
    control_tokens: bool
    cache_memory: float | None
    parallel: int | None

    defaults: Mapping[str, object] = field(default_factory=dict, repr=False)  # of all the above

    def deciding(self, only_the_cache: bool = False) -> dict[str, object]:
        """For a fingerprint. One at its default is left out, so a new flag changes no old one."""
        exempt = f"{_CHANGE_NO_REPLY} {_COUNT_BY_THEIR_CONTENT}".split()
        exempt += _COME_AFTER_THE_CACHE.split() if only_the_cache else []
        return {
            name: getattr(self, name)
            for name, default in self.defaults.items()
            if name not in exempt and getattr(self, name) != default
        }

    @property
    def of_a_request(self) -> dict[str, Any]:
        """The settings for `Request.of`. A line of a batch or an HTTP request may override them."""
        same = {name: getattr(self, name) for name in (*SAMPLING, *PENALTIES, "logprobs", "stop")}
        bias = {token: amount for given in self.logit_bias for token, amount in given.items()}
        same["chat_template_kwargs"] = self.template_options
        return same | {"logit_bias": bias, "max_tokens": self.max_tokens or MAX_TOKENS}

    @property
    def template_options(self) -> dict[str, Any]:
        """Variables for the chat template. Templates know the switch for thought by two names."""
        off = dict.fromkeys(("enable_thinking", "thinking"), False) if self.no_thinking else {}
        return (self.chat_template_config or {}) | off

    @property
    def mode(self) -> str:
        """The job, unless it is one plain prompt and its reply."""
        modes = "undo", "serve", "batch", "report", "chat", "edit"
        return next((name for name in modes if getattr(self, name) not in (None, False, ())), "")

    @property
    def asks_many(self) -> bool:
        """Whether the job is many independent replies."""
        return self.mode in ("serve", "batch", "report")

    @property
    def stdin_readers(self) -> int:
        paths = [self.prompt, *self.file, *self.draft_from, self.json_schema, self.batch]
        return paths.count("-") + self.chat
