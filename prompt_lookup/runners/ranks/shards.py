"""Give each rank its shard of every layer: some of the heads, and a slice of the MLP.

The embeddings, the norms and the output head are not split. After attention and after the MLP, the
ranks add up their partial results, so a pass waits for the link twice in each layer.
"""

import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np
from mlx.nn.layers.base import Module
from mlx.nn.layers.distributed import shard_linear
from mlx.utils import tree_flatten

from prompt_lookup import __version__
from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.core.errors import InputError, reading
from prompt_lookup.core.runner import Traits
from prompt_lookup.loading import checkpoint
from prompt_lookup.loading.files import files_in_use
from prompt_lookup.loading.hub import locate
from prompt_lookup.model import Mistral
from prompt_lookup.runners import model_code
from prompt_lookup.runners.caches import PortableKVCache
from prompt_lookup.runners.ranks.link import Link
from prompt_lookup.runners.weights import describe, keep_in_memory, mlx_device, tensor_types
from prompt_lookup.system.files import stamps_of

_SPLIT_BY_INPUT = ("o_proj", "down_proj")  # the other projections are split by their outputs
Share = tuple[Mistral, Tokenizer, Traits]
_Result = TypeVar("_Result")


def load_share(link: Link, name: str | None, dtype: str | None) -> Share:
    """Load this rank's part of the model.

    If any rank fails or differs, all raise the same error.
    """

    def read() -> tuple[Share, str]:
        folder = locate(name)
        model: Any = checkpoint.read_model(folder, dtype)[0]
        _check_divides(model, link.size)
        tokenizer = Tokenizer(folder)
        model.eos_ids = checkpoint.eos_ids(folder, tokenizer)
        model.cache_type = PortableKVCache
        traits = describe(
            model,
            model.args,
            f"{mlx_device()}, over {link.size} ranks",
            files=stamps_of(files_in_use(folder)),
        )
        sizes = model.args, traits.formats, tensor_types(model), __version__, model_code.digests()
        return (model, tokenizer, traits), str(zlib.crc32(repr(sizes).encode()))

    def split() -> tuple[None, str]:
        with reading("the weights"):
            return None, str(_split(model, link.group))

    model, tokenizer, traits = _on_all_ranks(
        link, read, "another model, --dtype or version of this program"
    )
    _on_all_ranks(link, split, "other weights")
    keep_in_memory()
    return model, tokenizer, traits


def _on_all_ranks(link: Link, work: Callable[[], tuple[_Result, str]], unlike: str) -> _Result:
    """Run `work` on every rank.

    It returns a result, and a checksum on which the ranks must agree.
    """
    try:
        result, checksum = work()
    except (InputError, OSError, MemoryError) as error:
        checksum = f"!{error}"
    found = link.gather(checksum)
    for rank, text in enumerate(found):
        if text.startswith("!"):
            raise InputError(text[1:] if rank == 0 else f"on rank {rank}, {text[1:]}")
    for rank, text in enumerate(found):
        if text != found[0]:
            raise InputError(f"rank {rank} has {unlike} than rank 0; give all ranks the same")
    return result


def _check_divides(model: Mistral, ranks: int) -> None:
    args = model.args
    remedy = "use another number of ranks, or another model"
    for what, n in (("key heads", args.num_key_value_heads), ("MLP units", args.intermediate_size)):
        if n % ranks:
            raise InputError(f"the model's {n} {what} do not divide among {ranks} ranks; {remedy}")
    for path, module in model.named_modules():
        if (
            path.endswith(_SPLIT_BY_INPUT)
            and "scales" in module
            and module.scales.shape[-1] % ranks
        ):
            raise InputError(
                f"the quantization groups of {path} do not divide among {ranks} ranks; {remedy}, "
                "or convert it with a smaller --q-group-size"
            )


def _split(model: Mistral, group: Any) -> int:
    """Read one matrix at a time and keep only this rank's slice.

    Return a checksum of the whole model.
    """
    # List only the parent modules. A list of the matrices would keep each whole one in memory.
    parents = [module for module in model.modules() if _parts(module)]
    checksum = 0
    for parent in parents:
        for name in _parts(parent):
            for tensor in dict(tree_flatten(parent[name].parameters())).values():
                checksum = zlib.crc32(_bytes_of(tensor), checksum)
            if name.endswith("_proj"):
                how = "sharded-to-all" if name in _SPLIT_BY_INPUT else "all-to-sharded"
                parent[name] = shard_linear(parent[name], how, group=group)
                mx.eval(parent[name].parameters())
    mx.clear_cache()
    return checksum


def _parts(module: Any) -> list[str]:
    """Return the names of the module's matrices and norms."""
    return [name for name, part in module.items() if isinstance(part, Module) and "weight" in part]


def _bytes_of(tensor: Any) -> Any:
    mx.eval(raw := mx.contiguous(tensor).view(mx.uint8))
    return np.asarray(raw).data
