"""Decide which files in a folder belong to the model. All other files are the user's."""

import re
from collections.abc import Iterable
from pathlib import Path

from prompt_lookup.core.errors import InputError, reading
from prompt_lookup.system.files import matching, read_json

INDEX = "model.safetensors.index.json"
CONFIG_FILES = ("config.json", "params.json", INDEX)
TOKENIZER_FILES = (
    "tokenizer.model",
    "tokenizer.model.v[0-9]",
    "tokenizer.model.v[0-9]m[0-9]",
    "tokenizer.json",
    "tekken.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
)
_OLDER_TOKENIZER_FILES = ("vocab.json", "merges.txt", "*.tiktoken")  # only transformers reads these
# A repo may hold the same weights in several of these forms. The first that exists is used.
WEIGHT_FILES = (
    "model*.safetensors",
    "weights*.safetensors",
    "consolidated*.safetensors",
    "weights.npz",
)
_OTHER_FORMATS = {
    ".gguf .ggml .llamafile": "GGUF weights, which are llama.cpp's and which we do not read",
    ".onnx": "ONNX weights, which we do not read",
    ".mlpackage .mlmodel .mlmodelc": "Core ML weights, which we do not read",
    ".h5 .keras .tflite": "TensorFlow weights, which we do not read",
    ".msgpack": "Flax weights, which we do not read",
    ".nemo": "NeMo weights, which we do not read",
    ".bin .pth .pt .ckpt": "PyTorch pickle weights, which can run code and so are never opened",
}
_USUAL_NAME = re.compile(r"(model|weights|consolidated)(-\d+-of-\d+|\.\d+)?\.(safetensors|npz)")


def weight_files(folder: Path) -> list[Path]:
    """Return one set of weight files, or an empty list.

    Shards are listed even if they are missing.
    """
    if (whole := folder / "model.safetensors").is_file():
        return [whole]
    with reading(folder / INDEX):
        names = {Path(n).name for n in read_json(folder / INDEX).get("weight_map", {}).values()}
    # Some repos carry a stale index, which names none of their files.
    if any((folder / name).is_file() for name in names):
        return [folder / name for name in sorted(names)]
    sets = [matching(folder, pattern) for pattern in WEIGHT_FILES]
    usual = [[path for path in found if _USUAL_NAME.fullmatch(path.name)] for found in sets]
    found = next(filter(None, usual + sets), [])
    if found and (shard := re.fullmatch(r"(\w+)-(\d+)-of-(\d{1,5})\.safetensors", found[0].name)):
        stem, number, total = shard.groups()
        first = min(int(number), 1)  # some repos count from 0
        numbers = range(first, max(int(total) + first, first + len(found)))
        return [folder / f"{stem}-{i:0{len(number)}}-of-{total}.safetensors" for i in numbers]
    return found


def files_in_use(folder: Path) -> list[Path]:
    """Return every file that loading the model may read."""
    return matching(
        folder, "*config*.json", "params.json", *_OLDER_TOKENIZER_FILES, *TOKENIZER_FILES
    ) + weight_files(folder)


def model_files(folder: Path) -> list[Path]:
    """Return every file that replacing the model may remove."""
    weights = [path for path in matching(folder, *WEIGHT_FILES) if _USUAL_NAME.fullmatch(path.name)]
    return matching(folder, *CONFIG_FILES, *TOKENIZER_FILES) + weights


def require_weights(folder: Path) -> list[Path]:
    """Return the weight files. If there are none, raise an error that says what the folder has."""
    if files := weight_files(folder):
        return files
    refuse_other_formats(folder, (path.name for path in folder.iterdir()))
    raise InputError(f"{folder} has no safetensors or npz weights; download the whole model")


def refuse_other_formats(place: object, names: Iterable[str]) -> None:
    suffixes = {Path(name).suffix.lower() for name in names if not name.startswith("training_args")}
    for known, form in _OTHER_FORMATS.items():
        if suffixes & set(known.split()):
            raise InputError(
                f"{place} holds {form}; use the model's original safetensors, or its MLX version "
                "from huggingface.co/mlx-community"
            )
