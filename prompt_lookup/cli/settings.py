"""What the flags said. Nothing changes it after parsing; docs/reference.md explains each flag."""

from dataclasses import dataclass
from typing import Any

from prompt_lookup.ranges import SAMPLING

MAX_TOKENS, PARALLEL, CACHE_GB, PROMPT_CACHE_GB = 4096, 4, 2.0, 10.0


@dataclass(frozen=True)
class Settings:
    # Input.
    prompt: str | None
    file: tuple[str, ...]
    system: str | None
    raw: bool
    chat: bool
    edit: tuple[str, ...]
    write: bool
    force: bool
    batch: str | None
    report: bool
    # The model.
    model: str | None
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
    stop: tuple[str, ...]
    json_schema: str | None
    # Drafting.
    drafter: str
    n_draft: int | None
    ngram_max: int | None
    ngram_min: int | None
    no_prior: bool
    draft_from: tuple[str, ...]
    draft_model: str | None
    remember: str | None
    # Output.
    color: bool
    explain: bool
    compare: bool
    json: bool
    quiet: bool
    # The server.
    serve: bool
    host: str | None
    port: int | None
    api_key: str | None
    cache_memory: float | None
    parallel: int | None

    @property
    def sampling(self) -> dict[str, Any]:
        """The arguments for a `Sampler`."""
        return {name: getattr(self, name) for name in SAMPLING}

    @property
    def asks_many(self) -> bool:
        """Whether the job is many independent replies."""
        return self.serve or self.batch is not None or self.report

    @property
    def token_limit(self) -> int:
        return self.max_tokens or MAX_TOKENS

    @property
    def text_options(self) -> dict[str, Any]:
        """The arguments for `stream_text`. An edit's reply continues a line that we began."""
        return {"max_tokens": self.token_limit, "stop": self.stop, "continues": bool(self.edit)}

    @property
    def stdin_readers(self) -> int:
        paths = [self.prompt, *self.file, *self.draft_from, self.json_schema, self.batch]
        return paths.count("-") + self.chat
