"""Write any supported checkpoint as a local folder in mlx-lm's format, quantized if asked."""

import json
import shutil
from argparse import Namespace
from pathlib import Path

from prompt_lookup.cli.command import Parser, command
from prompt_lookup.cli.progress import Progress
from prompt_lookup.cli.stderr import note
from prompt_lookup.core.errors import InputError
from prompt_lookup.core.ranges import GROUP_SIZES
from prompt_lookup.loading.files import INDEX, TOKENIZER_FILES
from prompt_lookup.loading.swap import recover, replacing
from prompt_lookup.system.files import matching

_SHARD_BYTES = 5 * 2**30


def _folder(text: str) -> Path:
    return Path(text).expanduser().resolve()


def _parse() -> Namespace:
    parser = Parser(description=__doc__)
    add = parser.add_argument
    add("--hf-path", required=True, metavar="REPO_OR_DIR", help="a Hugging Face repo or a folder")
    add("--mlx-path", type=_folder, default="mlx_model", metavar="DIR", help="default: mlx_model")
    add("-q", "--quantize", action="store_true", help="quantize the weights")
    add("--q-bits", type=int, choices=[2, 3, 4, 5, 6, 8], help="default: 4")
    add("--q-group-size", type=int, choices=GROUP_SIZES, help="default: 64")
    add("--dtype", choices=["float32", "float16", "bfloat16"], help="default: the weights' own")
    add("--force", action="store_true", help="replace the model in a folder that is not empty")
    args = parser.parse_args()
    if (args.q_bits or args.q_group_size) and not args.quantize:
        parser.error("--q-bits and --q-group-size need -q")
    return args


def _check_target(args: Namespace) -> None:
    target = args.mlx_path
    if target.is_file():
        raise InputError(f"{target} is a file; give --mlx-path a folder")
    if target == Path(args.hf_path).expanduser().resolve():
        raise InputError(f"{target} is the source; give --mlx-path another folder")
    recover(target)
    if target.exists() and any(target.iterdir()) and not args.force:
        raise InputError(f"{target} is not empty; choose another --mlx-path, or add --force")


def _write_model(source: Path, folder: Path, args: Namespace) -> str:
    """Write the weights and the config, and return a description of their size."""
    import mlx.core as mx  # imported late, so that --help answers at once
    from mlx.utils import tree_flatten

    from prompt_lookup.chat.tokenizer import Tokenizer
    from prompt_lookup.loading.checkpoint import hugging_face_name, read_model
    from prompt_lookup.loading.quantizing import count_weights, quantize

    model, config = read_model(source, args.dtype)
    if args.quantize:
        if config.get("quantization"):
            raise InputError(f"{args.hf_path} is quantized already; drop -q")
        bits = args.q_bits or 4
        group = args.q_group_size or 64
        config["quantization"] = quantize(model, Tokenizer(source), bits, group)
    if config.get("quantization"):
        config["quantization_config"] = config["quantization"]
    # mlx-lm cannot load these two config values. Removing them does not change the model for us.
    if "full_attention" not in config["layer_types"]:
        del config["layer_types"]
    if config["model_type"] == "ministral":
        config["model_type"] = "mistral"
    config["dtype"] = config["torch_dtype"] = str(model.norm.weight.dtype).rpartition(".")[2]

    shards: list[dict[str, mx.array]] = [{}]
    for path, tensor in dict(tree_flatten(model.parameters())).items():
        if sum(t.nbytes for t in shards[-1].values()) + tensor.nbytes > _SHARD_BYTES:
            shards.append({})
        shards[-1][hugging_face_name(path)] = tensor
    n_weights = count_weights(model)
    del model  # so that a shard leaves memory once it is written

    files: dict[str, str] = {}
    total = sum(tensor.nbytes for shard in shards for tensor in shard.values())
    mx.set_cache_limit(0)
    progress = Progress()
    done = 0
    for i, shard in enumerate(shards, 1):
        name = f"model-{i:05}-of-{len(shards):05}" if len(shards) > 1 else "model"
        for key, tensor in shard.items():
            mx.eval(tensor)  # one at a time, so that only one source tensor is in memory
            files[key] = f"{name}.safetensors"
            done += tensor.nbytes
            progress.show(f"Converting: {done / 1e6:,.0f} of {total / 1e6:,.0f} MB", done / total)
        progress.clear()
        note(f"Writing {name}.safetensors")
        try:
            mx.save_safetensors(str(folder / name), shard, {"format": "mlx"})
        except RuntimeError as error:
            raise InputError(f"cannot write {args.mlx_path} ({error}); free some space") from error
        shard.clear()
    index = {"metadata": {"total_size": total}, "weight_map": files}
    for name, content in (("config.json", config), (INDEX, index)):
        (folder / name).write_text(json.dumps(content, indent=2, sort_keys=True))
    return f"{total / 1e6:,.1f} MB, at {8 * total / n_weights:.2f} bits per weight"


@command
def main() -> None:
    args = _parse()
    _check_target(args)
    from prompt_lookup.chat.tokenizer import Tokenizer
    from prompt_lookup.loading.checkpoint import eos_ids
    from prompt_lookup.loading.config import read_config
    from prompt_lookup.loading.hub import locate

    source = locate(args.hf_path)
    target = args.mlx_path
    read_config(source)
    eos_ids(source, Tokenizer(source))  # refuse now if the result could not be loaded
    with replacing(target) as folder:
        size = _write_model(source, folder, args)
        for path in matching(source, *TOKENIZER_FILES):
            shutil.copyfile(path, folder / path.name)
    note(f"The weights take {size}.")
    note(f"Done. Run it with --model {target}")


if __name__ == "__main__":
    main()
