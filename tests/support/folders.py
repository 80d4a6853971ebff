"""Small random checkpoints, made by transformers and saved in each format, with real tokenizers."""

import json
import shutil
from copy import deepcopy
from functools import cache
from pathlib import Path

import mistral_common
import mlx.core as mx
import numpy as np
import torch
import transformers

ROOT = Path(__file__).parents[2]
TOKENIZERS = Path(mistral_common.__file__).parent / "data"
V1 = TOKENIZERS / "tokenizer.model.v1"
V2 = TOKENIZERS / "mistral_instruct_tokenizer_240216.model.v2"  # the default Mistral repo's
V3 = TOKENIZERS / "mistral_instruct_tokenizer_240323.model.v3"
V7 = TOKENIZERS / "mistral_instruct_tokenizer_241114.model.v7"
TEKKEN = TOKENIZERS / "tekken_240718.json"
SMOL = "HuggingFaceTB/SmolLM2-360M-Instruct"
IDS = np.random.default_rng(0).integers(3, 128, 40).tolist()

CHATML_MARKS = "<|im_start|>", "<|im_end|>"
CHATML = (
    "{% if tools %}Call with <tool_call>: {{ tools | tojson }}{% endif %}{% for m in messages %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls %}<tool_call>\n"
    "{{ call.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n\n"
)


@cache
def _short_tekken():
    tekken = json.loads(TEKKEN.read_bytes())
    return tekken | {"vocab": tekken["vocab"][:2000]}


def write_tekken(folder, version):
    """mistral-common's tekken, cut to 3,000 tokens, with the control tokens of the newest."""
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    tekken = deepcopy(_short_tekken())
    names = [token["token_str"].value for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
    names += ["[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]
    names += [f"<SPECIAL_{i}>" for i in range(len(names), 1000)]
    special = [{"rank": i, "token_str": name, "is_control": True} for i, name in enumerate(names)]
    tekken |= {"special_tokens": special}
    tekken["config"] |= {"version": version, "default_vocab_size": 3000, "num_vocab_tokens": 2000}
    (folder / "tekken.json").write_text(json.dumps(tekken))
    return folder / "tekken.json"


def random_model(family="mistral", **settings):
    shape = {
        "vocab_size": 128,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,  # not hidden_size / heads, as in Nemo
        "max_position_embeddings": 2048,
        "pad_token_id": None,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **shape | deepcopy(settings))
    kind = getattr(transformers, type(config).__name__.replace("Config", "ForCausalLM"))
    model = kind(config).eval()
    for name, tensor in model.named_parameters():  # norms and biases too, or they would not count
        torch.nn.init.normal_(tensor, mean=1.0 if "norm" in name else 0.0, std=0.15)
    return model


def reference_logits(model, ids=IDS):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].float().numpy()


def save(model, folder, tokenizer=V2, **options):
    model.save_pretrained(folder, **options)
    shutil.copy(tokenizer, folder / "tokenizer.model")
    return folder


def save_native(model, folder, npz=False, **extra):
    """Save in Mistral's own format or, with `npz`, in that of the old MLX example."""
    c, state = model.config, {k: v.numpy() for k, v in model.state_dict().items()}
    weights = {
        "tok_embeddings.weight": state["model.embed_tokens.weight"],
        "norm.weight": state["model.norm.weight"],
        "output.weight": state["lm_head.weight"],
    }
    names = {
        "attention_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
        "feed_forward.w1": "mlp.gate_proj",
        "feed_forward.w2": "mlp.down_proj",
        "feed_forward.w3": "mlp.up_proj",
    } | {f"attention.w{x}": f"self_attn.{x}_proj" for x in "qkvo"}
    for i in range(c.num_hidden_layers):
        for native, name in names.items():
            w = state[f"model.layers.{i}.{name}.weight"]
            if native[-2:] in ("wq", "wk"):
                heads, half = w.reshape(-1, c.head_dim, w.shape[1]), c.head_dim // 2
                w = np.stack([heads[:, :half], heads[:, half:]], axis=2).reshape(w.shape)
            weights[f"layers.{i}.{native}.weight"] = w
    params = {
        "dim": c.hidden_size,
        "hidden_dim": c.intermediate_size,
        "n_layers": c.num_hidden_layers,
        "n_heads": c.num_attention_heads,
        "n_kv_heads": c.num_key_value_heads,
        "head_dim": c.head_dim,
        "norm_eps": c.rms_norm_eps,
        "vocab_size": c.vocab_size,
    } | extra
    folder.mkdir(exist_ok=True)
    shutil.copy(V2, folder / "tokenizer.model.v3")
    if npz:
        np.savez(folder / "weights.npz", **weights)
        (folder / "config.json").write_text(json.dumps(params | {"model_type": "mistral"}))
    else:
        tensors = {name: mx.array(w) for name, w in weights.items()}
        mx.save_safetensors(str(folder / "consolidated"), tensors)
        (folder / "params.json").write_text(json.dumps(params))
    return folder


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({k: v for k, v in content.items() if k not in drop} | changes))


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    weights = change(mx.load(str(path)))
    mx.eval(weights)
    path.unlink()
    mx.save_safetensors(str(path), weights, {"format": "pt"})
