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
    "gpt2": {  # it adds learned positions to its embeddings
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

# With those above, these cover every file in known.py.
DELTA = {key: value for key, value in FAMILIES["qwen3_next"].items() if "linear" in key}
QWEN3_5 = SIZES | DELTA | {"full_attention_interval": 2}
QWEN_EXPERTS = {key: value for key, value in FAMILIES["qwen3_next"].items() if key not in DELTA}
ROUTED = {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.8,
    "moe_intermediate_size": 32,
}
GLM = {"attention_bias": False, "partial_rotary_factor": 0.5, "tie_word_embeddings": False}
GLM_EXPERTS = GLM | ROUTED | {"first_k_dense_replace": 1, "rope_scaling": None}
GRANITE = {
    "embedding_multiplier": 12,
    "attention_multiplier": 0.25,
    "logits_scaling": 1,
    "residual_multiplier": 1.0,
    "attention_bias": False,
    "mlp_bias": False,
    "tie_word_embeddings": False,
}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16}
MINISTRAL = {"rope_parameters": YARN | {"rope_theta": 1e4, "llama_4_scaling_beta": 0.1}}
MORE_FAMILIES = {
    "llama": {},
    "smollm3": {"no_rope_layers": [1, 0]},
    "phi": {"partial_rotary_factor": 0.5},
    "gemma": {},
    "gemma3": {"text_config": SIZES | FAMILIES["gemma3_text"] | {"model_type": "gemma3_text"}},
    "gemma4": {"text_config": SIZES | FAMILIES["gemma4_text"]},
    "glm": GLM,
    "glm4": GLM,
    "glm4_moe": GLM_EXPERTS | {"use_qk_norm": False},
    "glm4_moe_lite": {
        **GLM_EXPERTS,
        "num_key_value_heads": 2,
        "kv_lora_rank": 32,
        "q_lora_rank": 32,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 16,
    },
    "granite": GRANITE,
    "granitemoe": GRANITE | EXPERTS,
    "granitemoehybrid": {
        **GRANITE,
        **EXPERTS,
        "layer_types": ["mamba", "attention"],
        "shared_intermediate_size": 32,
        "mamba_n_heads": 4,
        "mamba_d_head": 16,
        "mamba_d_state": 32,
        "mamba_d_conv": 4,
        "mamba_n_groups": 1,
        "mamba_proj_bias": False,
        "mamba_conv_bias": True,
    },
    "lfm2_moe": {
        **FAMILIES["lfm2"],
        **ROUTED,
        "num_experts": 4,
        "use_expert_bias": True,
        "num_dense_layers": 1,
    },
    "mistral3": {"text_config": SIZES | MINISTRAL | {"model_type": "ministral3"}},
    "nemotron": {"hidden_act": "relu2", "norm_eps": 1e-5},
    "nemotron_h": {
        **ROUTED,
        **dict.fromkeys(("attention_bias", "mamba_proj_bias", "mlp_bias", "use_bias"), False),
        "hybrid_override_pattern": "M*E",
        "num_hidden_layers": 3,
        "mamba_num_heads": 2,
        "mamba_head_dim": 16,
        "ssm_state_size": 32,
        "conv_kernel": 4,
        "n_groups": 1,
        "layer_norm_epsilon": 1e-5,
        "use_conv_bias": True,
        "moe_shared_expert_intermediate_size": 32,
    },
    "qwen2": {"rope_scaling": YARN},
    "qwen3": {"tie_word_embeddings": False},
    "qwen3_moe": QWEN_EXPERTS | {"tie_word_embeddings": False, "norm_topk_prob": True},
    "qwen3_5": {"text_config": QWEN3_5},
    "qwen3_5_moe": {"text_config": QWEN3_5 | QWEN_EXPERTS},
}
KINDS = {"plain": "phi3", "sliding": "gemma3_text", "recurrent": "lfm2"}


def new_model(family, seed=0, **changes):
    """The model and its config."""
    config = SIZES | (FAMILIES | MORE_FAMILIES).get(family, {}) | {"model_type": family} | changes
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
    """Return a shared runner for the family. Tests must not change it."""
    return wrapped(random_model(family)[0])


def its_own_tokens(model, prompt, n, **options):
    from mlx_lm.generate import generate_step

    steps = generate_step(mx.array(prompt), model, max_tokens=n, **options)
    return [int(token) for token, _ in steps]


def write_folder(folder, family, **changes):
    """Write a model folder with Mistral's tokenizer and chat template."""
    model, config = random_model(family, vocab_size=32768, **changes)
    folder.mkdir(exist_ok=True)
    mx.save_safetensors(str(folder / "model"), dict(tree_flatten(model.parameters())))
    (folder / "config.json").write_text(json.dumps(config))
    pieces = mistral_tokenizer("mistral_instruct_tokenizer_240216.model.v2")
    shutil.copy(pieces, folder / "tokenizer.model")
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
