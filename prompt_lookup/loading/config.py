"""Read a model's config in any of its formats, and refuse what model.py cannot run."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from prompt_lookup.core.errors import InputError, reading
from prompt_lookup.core.ranges import Range
from prompt_lookup.core.rope import RoPEArgs
from prompt_lookup.loading.files import refuse_other_formats, weight_files
from prompt_lookup.model import ModelArgs
from prompt_lookup.system.files import read_json

Config = dict[str, Any]

FP8_REFUSAL = "unsupported FP8 weights; use the model's BF16 or MLX version"
_FAMILIES = ("mistral", "ministral", "ministral3", "llama", "qwen2", "qwen3", "smollm3")
_NATIVE_KEYS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "norm_eps": "rms_norm_eps",
}
_SIZE = Range(int, 1, 2**31)
_POSITIVE = Range(float, 1e-30, 1e30)
_FROM_ZERO = Range(float, 0, 1e9)
_RANGES = {  # these apply both at the top level and among the RoPE settings
    **dict.fromkeys(("hidden_size", "intermediate_size", "vocab_size", "head_dim"), _SIZE),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "sliding_window"), _SIZE),
    **dict.fromkeys(("factor", "low_freq_factor", "high_freq_factor"), _POSITIVE),
    **dict.fromkeys(("beta_fast", "beta_slow", "mscale", "mscale_all_dim"), _FROM_ZERO),
    "llama_4_scaling_beta": _FROM_ZERO,
    "attention_factor": _POSITIVE,
    "num_hidden_layers": Range(int, 1, 10_000),
    "max_window_layers": Range(int, 0),
    "no_rope_layer_interval": _SIZE,
    "max_position_embeddings": Range(int, 2),
    "original_max_position_embeddings": Range(float, 1),
    "rms_norm_eps": Range(float, 0, 1),
    "rope_theta": Range(float, 1.001, 1e30),
}
_TYPES = {
    **dict.fromkeys(("tie_word_embeddings", "use_sliding_window", "truncate"), bool),
    **dict.fromkeys(("rope_scaling", "rope_parameters", "quantization_config"), dict),
    "quantization": dict,
    "layer_types": list,
    "no_rope_layers": list,
}
_MINISTRAL3_ROPE = {  # what transformers assumes where the config has none
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class UnknownArchitectureError(InputError):
    """model.py cannot run this family, or this `setting` of it. mlx-lm may be able to."""

    def __init__(self, family: object, setting: str = "", what: str = "") -> None:
        super().__init__(family, setting, what)
        self.family = family
        self.setting = setting
        self.what = what or f"architecture {family!r}"

    def __str__(self) -> str:
        others = "another model" if self.setting else ", ".join(_FAMILIES)
        return (
            f"unsupported {self.what}; use {others}, or `pip install mlx-lm` (with Python 3.11 or "
            "later) and give the model to --model as it is"
        )


def read_config(folder: Path) -> Config:
    """Return the language model's settings under Hugging Face's names, with defaults filled in."""
    path = folder / ("config.json" if (folder / "config.json").exists() else "params.json")
    if not path.exists():
        if (folder / "adapter_config.json").exists():
            raise InputError(f"{folder} holds only a LoRA adapter; merge it into its model first")
        if not weight_files(folder):
            refuse_other_formats(folder, (path.name for path in folder.iterdir()))
        raise InputError(f"{folder} has no config.json or params.json; name a model's folder")
    config = read_json(path)
    with reading(path):
        if config.get("model_type") == "mistral3":  # a text model beside a vision tower
            shared = ("quantization", "quantization_config", "eos_token_id")
            outer = {key: config[key] for key in shared if key in config}
            tied = {"tie_word_embeddings": True} if config.get("tie_word_embeddings", True) else {}
            config = {"model_type": "mistral"} | outer | config["text_config"] | tied
        if "dim" in config and config.get("model_type", "mistral") == "mistral":
            _check_values({_NATIVE_KEYS[k]: config[k] for k in _NATIVE_KEYS if k in config}, path)
            config = _from_native(config)
        if config.get("model_type") is None:
            raise InputError(f"{path} lacks 'model_type'; restore the model's own file")
        if config["model_type"] not in _FAMILIES:
            raise UnknownArchitectureError(config["model_type"])
        _check_values(config, path)
        _refuse_unsupported(config)
        try:
            config = _spell_out(config)
            _check_together(model_args(config), config, path)
        except KeyError as key:
            raise InputError(f"{path} lacks {key}; restore the model's own file") from None
    return config


def _check_values(settings: Config, path: Path) -> None:
    native = {value: key for key, value in _NATIVE_KEYS.items() if path.name == "params.json"}
    for key, value in settings.items():
        name = f"{native.get(key, key)} in {path}"
        if value is None or (key == "sliding_window" and _ignores_window(settings)):
            continue
        if key in _RANGES:
            whole = isinstance(value, float) and value.is_integer()  # in JSON, 2.0 is an integer
            if whole and _RANGES[key].kind is int:
                value = settings[key] = int(value)
            _RANGES[key].check(name, value)
        elif not isinstance(value, kind := _TYPES.get(key, object)):
            wanted = {bool: "true or false", dict: "an object", list: "a list"}[kind]
            raise InputError(f"{name} cannot be {value!r:.40}; use {wanted}")
        elif isinstance(value, dict) and key in ("rope_scaling", "rope_parameters"):
            _check_values(value, path)


def _check_together(args: ModelArgs, config: Config, path: Path) -> None:
    rope = args.rope
    kinds = config["layer_types"]
    for wrong, message in [
        (args.head_dim % 2 or not args.head_dim, "head_dim must be even"),
        (
            args.num_attention_heads % args.num_key_value_heads,
            "num_attention_heads must be a multiple of num_key_value_heads",
        ),
        (len(kinds) != config["num_hidden_layers"], "layer_types must have one entry a layer"),
        (
            any(kind not in ("full_attention", "sliding_attention") for kind in kinds),
            "layer_types may hold only full_attention and sliding_attention",
        ),
        (rope.low_freq_factor > rope.high_freq_factor, "low_freq_factor exceeds high_freq_factor"),
    ]:
        if wrong:
            raise InputError(f"in {path}, {message}; restore the model's own file")


def stop_ids(settings: Config, path: Path) -> list[int]:
    stated = settings.get("eos_token_id")
    ids = [i for i in (stated if isinstance(stated, list) else [stated]) if i is not None]
    for i in ids:
        Range(int, -1).check(f"eos_token_id in {path}", i)
    return ids


def _ignores_window(config: Config) -> bool:
    """Return True if transformers ignores the window: Llama, or Qwen and SmolLM3 by default."""
    family = config.get("model_type")
    must_ask = family in ("qwen2", "qwen3", "smollm3")
    return family == "llama" or (must_ask and not config.get("use_sliding_window"))


def _from_native(params: Config) -> Config:
    """Convert Mistral's params.json, which the old MLX example saved as config.json."""
    config = {_NATIVE_KEYS.get(key, key): value for key, value in params.items()}
    config["model_type"] = "mixtral" if params.get("moe") else "mistral"
    window = params.get("sliding_window") or params.get("_sliding_window")
    # The pattern repeats over the layers.
    pattern = window if isinstance(window, list) else [window]
    with reading("sliding_window in params.json", "use a number, null, or a list of those"):
        config["sliding_window"] = max(int(w or 0) for w in pattern) or None
    config["layer_types"] = [
        "sliding_attention" if pattern[i % len(pattern)] else "full_attention"
        for i in range(params["n_layers"])
    ]
    # Only 7B v0.1 has a window and no stated base, and it was trained with 10,000.
    config.setdefault("rope_theta", 1e4 if window else 1e6)
    if yarn := params.get("yarn"):
        config["model_type"] = "ministral3"
        config["rope_scaling"] = {
            "rope_type": "yarn",
            "factor": yarn["factor"],
            "original_max_position_embeddings": yarn["original_max_position_embeddings"],
            "beta_fast": yarn["beta"],
            "beta_slow": yarn["alpha"],
            "mscale": 1.0,
            "mscale_all_dim": 0.0 if yarn.get("apply_scale", True) else 1.0,
            "llama_4_scaling_beta": (params.get("llama_4_scaling") or {}).get("beta", 0.0),
        }
    return config


def _refuse_unsupported(config: Config) -> None:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    plain = {
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "rope_traditional": False,
        "rope_interleaved": False,
        "partial_rotary_factor": 1.0,
    }
    for key, value in plain.items():
        if (stated := rope.get(key, config.get(key))) not in (None, value, "swish"):
            raise UnknownArchitectureError(config["model_type"], key, f"setting {key}={stated!r}")
    if any(isinstance(value, dict) for value in rope.values()):
        raise InputError("unsupported rope_parameters for each kind of layer; use another model")
    if (config.get("quantization_config") or {}).get("quant_method") == "fp8":
        # mlx-lm's bfloat16 copies keep this key, so we check the tensors.
        del config["quantization_config"]
    packing = (config.get("quantization_config") or {}) | (config.get("quantization") or {})
    if method := packing.get("quant_method") or packing.get("qformat_weight"):
        raise InputError(
            f"unsupported {str(method).upper()} weights; use the model's BF16 or MLX version"
        )


def _spell_out(config: Config) -> Config:
    """Fill in transformers' defaults. mlx-lm's differ, so a converted folder must state them."""
    config = {key: value for key, value in config.items() if value is not None or "window" in key}
    family = config["model_type"]
    n_layers = config["num_hidden_layers"]
    heads = config["num_attention_heads"]
    fixed_head = family in ("qwen3", "ministral3")
    config.setdefault("head_dim", 128 if fixed_head else config["hidden_size"] // heads)
    config.setdefault("num_key_value_heads", heads)
    config.setdefault("max_position_embeddings", 32768)
    config.setdefault("rms_norm_eps", 1e-5 if family == "ministral3" else 1e-6)

    if family == "smollm3":
        _spell_out_smollm3(config)
    window = config.get("sliding_window", None if family in ("ministral3", "smollm3") else 4096)
    window = config["sliding_window"] = None if _ignores_window(config) else window
    first_sliding = config.get("max_window_layers", 28) if family.startswith("qwen") else 0
    config["layer_types"] = config.get("layer_types") or [
        "sliding_attention" if window and i >= first_sliding else "full_attention"
        for i in range(n_layers)
    ]

    # Version 4 of transformers has rope_theta and rope_scaling; version 5 has rope_parameters.
    usual = _MINISTRAL3_ROPE if family == "ministral3" else {}
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or usual)
    kind = rope.setdefault("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3", "yarn"):
        raise UnknownArchitectureError(family, "rope_scaling", f"RoPE type {kind!r}")
    config["rope_theta"] = rope["rope_theta"] = rope.get("rope_theta") or config.get(
        "rope_theta", 1e4
    )
    if kind != "default":
        key = "original_max_position_embeddings"
        context = config["max_position_embeddings"]
        rope[key] = config.get(key) or rope.get(key) or context
        rope["factor"] = rope["factor"] or context / rope[key]
    if family != "ministral3":
        rope.pop("llama_4_scaling_beta", None)
    config["rope_parameters"] = rope
    config["rope_scaling"] = None if kind == "default" else rope
    return config


def _spell_out_smollm3(config: Config) -> None:
    """Fill in `no_rope_layers`.

    Despite its name, it has 1 for a layer with RoPE and 0 for one without.
    """
    every = config.get("no_rope_layer_interval", 4)
    usual = [int((i + 1) % every != 0) for i in range(config["num_hidden_layers"])]
    has_rope = config.setdefault("no_rope_layers", usual)
    config.setdefault("rope_theta", 2e6)
    slides = config.get("use_sliding_window") and config.get("sliding_window")
    kinds = ["sliding_attention" if slides and not x else "full_attention" for x in has_rope]
    config.setdefault("layer_types", kinds)


def model_args(config: Config) -> ModelArgs:
    stated = config["rope_parameters"]
    names = [field.name for field in fields(RoPEArgs)]
    # For transformers, both zero and null mean "unset".
    rope = RoPEArgs(**{k: stated[k] for k in names if stated.get(k) or stated.get(k) is False})
    context = config["max_position_embeddings"]
    if rope.rope_type == "yarn":  # Qwen's recipe adds the scaling and leaves the length alone
        context = max(context, int(rope.factor * rope.original_max_position_embeddings))
    has_rope = config["no_rope_layers"] if config["model_type"] == "smollm3" else ()
    return ModelArgs(
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"],
        num_attention_heads=config["num_attention_heads"],
        num_key_value_heads=config["num_key_value_heads"],
        head_dim=config["head_dim"],
        vocab_size=config["vocab_size"],
        rms_norm_eps=float(config["rms_norm_eps"]),
        max_position_embeddings=context,
        rope=rope,
        windows=tuple(
            config["sliding_window"] if kind == "sliding_attention" else None
            for kind in config["layer_types"]
        ),
        tie_word_embeddings=bool(config.get("tie_word_embeddings")),
        qkv_bias=config["model_type"] == "qwen2",
        qk_norm=config["model_type"] == "qwen3",
        layers_without_rope=tuple(i for i, x in enumerate(has_rope) if not x),
    )
