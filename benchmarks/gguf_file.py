"""Write a model's weights in llama.cpp's file format. 4 bits become Q4_0, and 8 bits Q8_0."""

from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.loading.checkpoint import hugging_face_name, read_model


def write_gguf(folder: Path, dtype: str | None, path: Path, with_tokenizer: bool = False) -> None:
    """Write the file.

    Without a tokenizer, llama.cpp accepts only token ids. A tokenizer must be SentencePiece or
    SmolLM2's.
    """
    import gguf

    model, config = read_model(folder, dtype)
    args = model.args
    stored = config.get("quantization") or {"bits": 4}
    extras = args.qkv_bias or args.qk_norm or any(args.windows) or args.rope.rope_type != "default"
    if (
        extras
        or args.layers_without_rope
        or stored["bits"] not in (4, 8)
        or stored.get("mode", "affine") != "affine"
    ):
        raise ValueError("only a plain Mistral or Llama, whole or in 4 or 8 bits, can be written")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(args.max_position_embeddings)
    writer.add_embedding_length(args.hidden_size)
    writer.add_block_count(len(model.layers))
    writer.add_feed_forward_length(args.intermediate_size)
    writer.add_head_count(args.num_attention_heads)
    writer.add_head_count_kv(args.num_key_value_heads)
    writer.add_key_length(args.head_dim)
    writer.add_value_length(args.head_dim)
    writer.add_rope_dimension_count(args.head_dim)
    writer.add_rope_freq_base(args.rope.rope_theta)
    writer.add_layer_norm_rms_eps(args.rms_norm_eps)
    writer.add_vocab_size(args.vocab_size)
    if with_tokenizer:
        _add_tokenizer(writer, folder)
    else:
        writer.add_tokenizer_model("none")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(model.layers))
    types = gguf.GGMLQuantizationType
    for key, leaf in sorted(item for item in model.named_modules() if "weight" in item[1]):
        name = f"{names.get_name(hugging_face_name(key))}.weight"
        tensor = leaf.weight
        kind = None
        if "scales" in leaf:
            kind = types.Q4_0 if leaf.bits == 4 else types.Q8_0
            parts = [_expanded(leaf, slice(at, at + 64)) for at in range(0, len(tensor), 64)]
            array = np.concatenate([gguf.quantize(part, kind) for part in parts])
        elif tensor.ndim > 1 and tensor.dtype == mx.bfloat16:
            array = np.asarray(tensor.view(mx.uint8))
            kind = types.BF16
        else:
            array = np.asarray(tensor.astype(mx.float32) if tensor.ndim == 1 else tensor)
        if key.endswith(("q_proj", "k_proj")):  # llama.cpp's RoPE pairs adjacent rows
            halves = array.reshape(-1, 2, args.head_dim // 2, array.shape[1])
            array = halves.swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: Any, folder: Path) -> None:
    import gguf

    if (folder / "tokenizer.model").exists():
        pieces, scores, types = zip(*gguf.SentencePieceVocab(folder).all_tokens(), strict=True)
        writer.add_tokenizer_model("llama")
        writer.add_token_list(pieces)
        writer.add_token_scores(scores)
        writer.add_token_types(types)
        return
    tokenizer = Tokenizer(folder)
    kinds = gguf.TokenType
    words = sorted(tokenizer.vocabulary, key=tokenizer.vocabulary.__getitem__)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(words)
    controls = map(tokenizer.control_name, range(len(words)))
    writer.add_token_types([kinds.CONTROL if name else kinds.NORMAL for name in controls])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def _expanded(leaf: Any, rows: slice) -> np.ndarray:
    """Dequantize some rows in NumPy, which is many times faster at this than MLX on a CPU."""
    values = np.asarray(leaf.weight)[rows].view(np.uint8)
    if leaf.bits == 4:
        values = np.stack([values & 15, values >> 4], axis=-1)
    scales, biases = (np.asarray(x[rows].astype(mx.float32)) for x in (leaf.scales, leaf.biases))
    groups = values.reshape(*scales.shape, -1) * scales[..., None] + biases[..., None]
    return groups.reshape(len(groups), -1)
