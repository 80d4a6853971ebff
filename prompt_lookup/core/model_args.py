"""A model's sizes and options, under the names that its config.json gives them."""

from dataclasses import dataclass

from prompt_lookup.core.rope import RoPEArgs


@dataclass(frozen=True)
class ModelArgs:
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    rms_norm_eps: float
    max_position_embeddings: int
    rope: RoPEArgs
    windows: tuple[int | None, ...]  # for each layer, its sliding window or None
    tie_word_embeddings: bool = False
    qkv_bias: bool = False  # Qwen2.5
    qk_norm: bool = False  # Qwen3
    layers_without_rope: tuple[int, ...] = ()  # SmolLM3
