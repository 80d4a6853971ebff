"""Time and memory to index a text for --draft-from: python -m benchmarks.indexing FILE..."""

import sys
import time
import tracemalloc

from prompt_lookup import AutoDrafter, NgramDrafter, PromptLookup, Tokenizer
from prompt_lookup.cli.drafting import source_ids
from prompt_lookup.cli.texts import read_files
from prompt_lookup.loading.hub import locate


def measure(path: str, tokenizer: Tokenizer) -> None:
    began = time.perf_counter()
    tokens = source_ids(read_files([path])[0], tokenizer)
    print(f"{path}: {len(tokens):,} tokens, encoded in {time.perf_counter() - began:.2f} s")
    for name, make in (("auto", AutoDrafter), ("lookup", PromptLookup), ("ngram", NgramDrafter)):
        began = time.perf_counter()
        make().add_source(tokens)
        seconds = time.perf_counter() - began
        tracemalloc.start()  # it slows the work down, so it gets a run of its own
        make().add_source(tokens)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"  {name}: {seconds:.2f} s, {peak / 1e6:.1f} MB, {peak / len(tokens):.0f} B a token")


if __name__ == "__main__":
    shared = Tokenizer(locate(None))
    for argument in sys.argv[1:]:
        measure(argument, shared)
