"""Tiny random models of mlx-lm's, with each kind of cache."""

import json
import shutil
from functools import cache
from importlib import import_module

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map_with_path

from benchmarks.replies import mistral_tokenizer

WINDOW = 6
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "vocab_size": 64,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 4096,
    "rope_theta": 1e4,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
WINDOWS = {"sliding_window": WINDOW, "sliding_window_pattern": 2}
FAMILIES = {
    "phi3": {},
    "mixtral": EXPERTS,
    "gemma2": {"query_pre_attn_scalar": 16},  # it does its attention by itself
    "gemma3_text": WINDOWS | {"query_pre_attn_scalar": 16},
    "gemma4_text": {  # its last two layers use the keys of the first two
        **WINDOWS,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 0,
    },
    "gpt_oss": EXPERTS | {"sliding_window": WINDOW},
    "qwen3_next": {
        "full_attention_interval": 2,
        "linear_num_value_heads": 2,
        "linear_num_key_heads": 1,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_conv_kernel_dim": 4,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "decoder_sparse_step": 1,
        "shared_expert_intermediate_size": 32,
        "moe_intermediate_size": 32,
        "mlp_only_layers": [],
        "partial_rotary_factor": 0.5,
    },
    "lfm2": {
        "norm_eps": 1e-5,
        "conv_bias": False,
        "conv_L_cache": 3,
        "block_dim": 32,
        "block_ff_dim": 32,
        "block_multiple_of": 8,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": False,
        "full_attn_idxs": [1],
    },
    "falcon_h1": {"mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_d_head": 16, "mamba_d_state": 32},
    "gpt2": {  # it adds learnt positions to its embeddings
        "n_ctx": 512,
        "n_positions": 512,
        "max_position_embeddings": 512,
        "n_embd": 32,
        "n_head": 2,
        "n_layer": 2,
        "layer_norm_epsilon": 1e-5,
        "num_key_value_heads": 2,
    },
}
KINDS = {"plain": "phi3", "sliding": "gemma3_text", "recurrent": "lfm2"}


def new_model(family, seed=0, **changes):
    """The model and its config."""
    config = SIZES | FAMILIES.get(family, {}) | {"model_type": family} | changes
    module = import_module(f"mlx_lm.models.{family}")
    mx.random.seed(seed)
    model = module.Model(module.ModelArgs.from_dict(config))

    def redrawn(name, w):  # large layers and a small embedding, so that the context sways the pick
        return (
            w
            if w.ndim == 1
            else (0.05 if "embed_tokens" in name else 0.3) * mx.random.normal(w.shape)
        )

    model.update(tree_map_with_path(redrawn, model.parameters()))
    model.eval()
    mx.eval(model.parameters())
    return model, config


random_model = cache(new_model)


def wrapped(model):
    from prompt_lookup.runners.mlx_lm.loading import wrap

    return wrap(model, frozenset(), {})


@cache
def runner(family):
    """Do not change it."""
    return wrapped(random_model(family)[0])


def its_own_tokens(model, prompt, n, **options):
    from mlx_lm.generate import generate_step

    steps = generate_step(mx.array(prompt), model, max_tokens=n, **options)
    return [int(token) for token, _ in steps]


def write_folder(folder, family, **changes):
    """With Mistral's tokenizer and chat template."""
    model, config = random_model(family, vocab_size=32768, **changes)
    folder.mkdir(exist_ok=True)
    mx.save_safetensors(str(folder / "model"), dict(tree_flatten(model.parameters())))
    (folder / "config.json").write_text(json.dumps(config))
    pieces = mistral_tokenizer("mistral_instruct_tokenizer_241114.model.v7")
    shutil.copy(pieces, folder / "tokenizer.model")
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
