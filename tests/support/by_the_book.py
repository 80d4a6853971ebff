"""Mistral as a paper would state it: one token at a time, with no cache, mask or kernel."""

import numpy as np


def mistral_by_the_book(model, text):
    """The logits after each token, from the weights of `model` and none of its code."""
    args = model.args
    half, group = args.head_dim // 2, args.num_attention_heads // args.num_key_value_heads

    def linear(layer, x):
        return x @ np.array(layer.weight).T

    def norm(layer, x):
        size = np.sqrt((x * x).mean(axis=-1, keepdims=True) + args.rms_norm_eps)
        return x / size * np.array(layer.weight)

    def heads(layer, x):
        bias = np.array(layer.bias) if args.qkv_bias else 0
        return (linear(layer, x) + bias).reshape(len(text), -1, args.head_dim)

    def rotate(x):
        angles = np.outer(range(len(text)), args.rope.rope_theta ** (-np.arange(half) / half))
        turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)[:, None]
        return np.concatenate([turned.real, turned.imag], axis=-1)

    x = np.array(model.embed_tokens.weight)[text]
    for block, window in zip(model.layers, args.windows, strict=True):
        attention, mlp, h = block.self_attn, block.mlp, norm(block.input_layernorm, x)
        q, k, v = (heads(attention[f"{name}_proj"], h) for name in "qkv")
        if args.qk_norm:
            q, k = norm(attention.q_norm, q), norm(attention.k_norm, k)
        q, k, mixed = rotate(q), rotate(k), np.zeros(q.shape)
        for i, head in np.ndindex(q.shape[:2]):
            seen = list(range(i + 1))[-(window or len(text)) :]
            weights = np.exp(k[seen, head // group] @ q[i, head] / np.sqrt(args.head_dim))
            mixed[i, head] = weights @ v[seen, head // group] / weights.sum()
        x = x + linear(attention.o_proj, mixed.reshape(len(text), -1))
        h = norm(block.post_attention_layernorm, x)
        gate = linear(mlp.gate_proj, h)
        x = x + linear(mlp.down_proj, gate / (1 + np.exp(-gate)) * linear(mlp.up_proj, h))
    head = model.embed_tokens if args.tie_word_embeddings else model.lm_head
    return linear(head, norm(model.norm, x))
