"""A `Request` is a `Query` that has been encoded for one model, and is ready to be decoded."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from prompt_lookup.chat.replies.constraint import constraint_for
from prompt_lookup.chat.replies.reply_format import ReplyFormat
from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.core.ranges import MAX_TOKENS
from prompt_lookup.core.sampling import Constraint, Sampler
from prompt_lookup.engine.query import N_SEEDS, Query


@dataclass(frozen=True)
class Request:
    prompt_ids: Sequence[int]
    max_tokens: int = MAX_TOKENS
    sampler: Sampler = field(default_factory=Sampler)
    stop: Sequence[str] = ()
    grammar: Constraint | None = None
    logprobs: int | None = None  # if set, each token is scored, with this many alternatives
    continues: bool = False  # keep a space that begins the reply
    reply_format: ReplyFormat | None = None  # separates the thought, the answer and the tool calls
    has_schema: bool = False
    # The remaining fields affect only the speed.
    prediction: Sequence[int] = ()  # text to copy from, for this request alone
    checkpoints: Sequence[int] = ()  # lengths of the prefixes that later prompts may share
    is_keystroke: bool = False  # an editor's prompt, which supersedes that editor's previous one

    def with_grammar(self, query: Query, tokenizer: Tokenizer) -> "Request":
        """Return a copy whose answer follows the schema, and whose calls follow their tools."""
        schema = query.json_schema
        grammar = constraint_for(
            tokenizer, self.reply_format, schema, query.must_call, self.max_tokens
        )
        return replace(self, grammar=grammar, has_schema=schema is not None)

    def reseeded(self, step: int) -> "Request":
        """Return a copy whose seed is higher by `step`."""
        seed = (self.sampler.seed + step) % N_SEEDS
        return replace(self, sampler=replace(self.sampler, seed=seed))
