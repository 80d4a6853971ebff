"""llama.cpp decoding several sequences in one batch, greedily, with no server in between."""

import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from prompt_lookup.system.machine import threads

_MOST_ROWS = 4096


def decode_together(
    gguf: Path, prompts: Sequence[list[int]], limit: int, eos_ids: Collection[int]
) -> list[tuple[int, float]]:
    """Return the number of tokens in each prompt's reply, and the seconds until it ended."""
    import llama_cpp as c
    from llama_cpp import Llama

    with ExitStack() as cleanup:
        loaded = Llama(str(gguf), n_ctx=32, n_threads=threads(), verbose=False)
        cleanup.callback(loaded.close)
        loaded.eval(prompts[0][:4])  # page the weights in
        settings = c.llama_context_default_params()
        settings.n_ctx = len(prompts) * (max(map(len, prompts)) + limit)
        settings.n_batch = _MOST_ROWS
        settings.n_seq_max = len(prompts)
        settings.n_threads = settings.n_threads_batch = threads()
        context = c.llama_init_from_model(loaded.model, settings)
        cleanup.callback(c.llama_free, context)
        batch = c.llama_batch_init(_MOST_ROWS, 0, 1)
        cleanup.callback(c.llama_batch_free, batch)

        texts = [list(prompt) for prompt in prompts]
        fed = [0] * len(prompts)
        ended: dict[int, tuple[int, float]] = {}
        began = time.perf_counter()
        while running := [i for i in range(len(prompts)) if i not in ended]:
            rows = [(i, place) for i in running for place in range(fed[i], len(texts[i]))]
            if len(rows) > _MOST_ROWS:
                raise ValueError(f"the prompts have over {_MOST_ROWS} tokens in all")
            batch.n_tokens = len(rows)
            last_rows = {i: row for row, (i, _) in enumerate(rows)}
            for row, (i, place) in enumerate(rows):
                batch.token[row] = texts[i][place]
                batch.pos[row] = place
                batch.n_seq_id[row] = 1
                batch.seq_id[row][0] = i
                batch.logits[row] = row == last_rows[i]
            if status := c.llama_decode(context, batch):
                raise RuntimeError(f"llama_decode returned {status}")
            for i, row in last_rows.items():
                logits = c.llama_get_logits_ith(context, row)
                fed[i] = len(texts[i])
                texts[i].append(int(np.ctypeslib.as_array(logits, (loaded.n_vocab(),)).argmax()))
                written = len(texts[i]) - len(prompts[i])
                if texts[i][-1] in eos_ids or written == limit:
                    ended[i] = written, time.perf_counter() - began
        return list(ended.values())
