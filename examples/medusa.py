"""Train draft heads on a frozen model, and decode with them: python examples/medusa.py "PROMPT"

The model picks the next token from its last hidden state. Here three small heads read the same
state, and predict the three tokens after that one. Their guesses are verified in two ways:

- as a chain of each head's best token: blockwise parallel decoding (Stern et al., 2018)
- as a tree of each head's best few tokens: Medusa (Cai et al., 2024)

The first run trains the heads on the corpus that ships with the package, which takes a few minutes
on a CPU. Later runs load them from the cache folder.
"""

import argparse
import hashlib
import heapq
import lzma
import sys
from collections import Counter
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # so that it runs from a checkout
try:
    import mlx.core as mx
    import mlx.nn as nn
    import mlx.optimizers
    import numpy as np
    from platformdirs import user_cache_path

    import prompt_lookup as pl
except ImportError as error:
    sys.exit(f"error: {error}; run: pip install -r requirements.txt")

N_HEADS = 3
N_CANDIDATES = 2048  # the heads choose among the most common tokens, which makes training cheap
TREE_SIZE = 15
BATCH_SIZE = 256
EPOCHS = 3


@mx.custom_function
def numpy_matmul(a: mx.array, b: mx.array) -> mx.array:
    return mx.array(np.asarray(a) @ np.asarray(b))


@numpy_matmul.vjp
def numpy_matmul_gradients(inputs: list[mx.array], cotangent: mx.array, _: mx.array) -> list[Any]:
    a, b = inputs
    return [numpy_matmul(cotangent, b.T), numpy_matmul(a.T, cotangent)]


# On Linux without a GPU, MLX multiplies matrices about 30 times more slowly than NumPy does.
matmul: Any = numpy_matmul if mx.default_device() == mx.cpu else mx.matmul


class Heads(nn.Module):
    """Head k predicts the token k + 2 places after the one whose hidden state it reads."""

    def __init__(self, hidden_size: int, n_candidates: int) -> None:
        super().__init__()
        # With zeros here, each head starts as a copy of the model's own prediction.
        self.weights = [mx.zeros((hidden_size, hidden_size)) for _ in range(N_HEADS)]
        self.biases = [mx.zeros(hidden_size) for _ in range(N_HEADS)]
        self.candidates = mx.zeros(n_candidates, mx.int32)  # their token ids
        self.output = mx.zeros((hidden_size, n_candidates))  # their part of the model's own matrix
        self.freeze(keys=["candidates", "output"])

    def __call__(self, states: mx.array) -> mx.array:
        """Map hidden states, (n, hidden_size), to logits, (heads, n, candidates)."""
        logits = []
        for weight, bias in zip(self.weights, self.biases, strict=True):
            x = states + nn.silu(matmul(states, weight) + bias)
            logits.append(matmul(x, self.output))
        return mx.stack(logits)


class HeadDrafter(pl.HiddenStateDrafter):
    """Guess the likeliest paths through each head's `width` best tokens. Width 1 gives a chain."""

    def __init__(self, heads: Heads, width: int) -> None:
        self.heads = heads
        self.width = width

    def propose(self) -> pl.Draft:
        # The model has picked the last token from this state, so head 0 predicts the next one.
        state = mx.array(self.hidden_states[-1:])
        probabilities = np.array(mx.softmax(self.heads(state)[:, 0], axis=-1))
        best = np.argsort(-probabilities, axis=1)[:, : self.width]

        draft = pl.Draft()
        queue: list[tuple[float, int, int, int]] = []  # -probability, head, candidate, parent row

        def offer(head: int, parent: int, path_probability: float) -> None:
            for candidate in best[head]:
                probability = path_probability * probabilities[head, candidate]
                heapq.heappush(queue, (-probability, head, int(candidate), parent))

        offer(head=0, parent=0, path_probability=1.0)
        while queue and len(draft.tokens) < TREE_SIZE:
            negative_probability, head, candidate, parent = heapq.heappop(queue)
            draft.tokens.append(int(self.heads.candidates[candidate]))
            draft.parents.append(parent)
            if head + 1 < N_HEADS:
                offer(head + 1, len(draft.tokens), -negative_probability)
        return draft


def train(model: pl.Target, tokenizer: pl.Tokenizer, n_tokens: int) -> Heads:
    rng = np.random.default_rng(0)
    mx.random.seed(0)
    corpus = lzma.decompress((ROOT / "prompt_lookup/data/corpus.txt.xz").read_bytes()).decode()
    texts = corpus.split("\f")
    rng.shuffle(texts)

    # Read each text as a prompt. Each state's targets are the tokens 2, 3 and 4 places later.
    reader = pl.HiddenStateDrafter()
    states: list[np.ndarray] = []
    targets: list[list[int]] = []
    while texts and len(targets) < n_tokens:
        ids = tokenizer.encode(texts.pop())[: min(n_tokens, 512)]
        list(pl.PromptLookupDecoder(model, reader).steps(ids, max_tokens=1))
        for i in range(len(ids) - N_HEADS - 1):
            states.append(reader.hidden_states[i])
            targets.append(ids[i + 2 : i + 2 + N_HEADS])
        print(f"\rReading the corpus: {len(targets):,} of {n_tokens:,}", end="", file=sys.stderr)
    print(file=sys.stderr)

    counts = Counter(first for first, *_ in targets)
    candidates = [token for token, _ in counts.most_common(N_CANDIDATES)]
    hidden_size = len(states[0])
    heads = Heads(hidden_size, len(candidates))
    heads.candidates = mx.array(candidates)
    heads.output = mx.array(reader.logits_of(np.eye(hidden_size))[:, candidates])
    label_of = {token: label for label, token in enumerate(candidates)}
    labels = np.array([[label_of.get(token, -1) for token in row] for row in targets])
    inputs = np.array(states)

    def loss_of(x: mx.array, y: mx.array) -> mx.array:
        losses = nn.losses.cross_entropy(heads(x), mx.maximum(y, 0))
        return (losses * (y >= 0)).mean()  # a target that is not a candidate teaches nothing

    n_batches = max(len(inputs) // BATCH_SIZE, 1)
    optimizer = mlx.optimizers.Adam(mlx.optimizers.cosine_decay(2e-3, EPOCHS * n_batches))
    for epoch in range(1, EPOCHS + 1):
        total = 0.0
        for batch in np.array_split(rng.permutation(len(inputs)), n_batches):
            x = mx.array(inputs[batch])
            y = mx.array(labels[batch].T)
            loss, gradients = nn.value_and_grad(heads, loss_of)(x, y)
            optimizer.update(heads, gradients)
            mx.eval(loss, heads.parameters(), optimizer.state)
            total += float(loss)
        print(f"Epoch {epoch} of {EPOCHS}: loss {total / n_batches:.2f}", file=sys.stderr)
    return heads


def load_or_train(model: pl.Target, tokenizer: pl.Tokenizer, name: str, n_tokens: int) -> Heads:
    """The cache key covers this file, so any change that you make here trains new heads."""
    key = hashlib.sha256(f"{name} {n_tokens} ".encode() + Path(__file__).read_bytes())
    path = user_cache_path("mlx-prompt-lookup") / f"medusa-{key.hexdigest()[:16]}.npz"
    if path.exists():
        with np.load(path) as saved:
            weights = {key: mx.array(value) for key, value in saved.items()}
        heads = Heads(*weights["output"].shape)
        heads.load_weights(list(weights.items()))
        return heads
    heads = train(model, tokenizer, n_tokens)
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    partial = path.with_suffix(".partial.npz")  # so that a kill leaves no damaged cache
    heads.save_weights(str(partial))
    partial.replace(path)
    return heads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--train-tokens", type=int, default=50_000)
    args = parser.parse_args()
    if args.max_tokens < 2 or args.train_tokens < 10:
        sys.exit("error: a limit is too low; give at least --max-tokens 2 and --train-tokens 10")

    model, tokenizer = pl.load(args.model, "float32")  # so that no near-tie changes the reply
    prompt = tokenizer.encode_chat(args.prompt)
    reply = list(pl.PromptLookupDecoder(model, pl.Drafter()).generate(prompt, args.max_tokens))
    heads = load_or_train(model, tokenizer, args.model, args.train_tokens)
    print(repr(tokenizer.decode(reply)), end="\n\n")

    drafters = {
        "heads as a chain": HeadDrafter(heads, width=1),
        "heads as a tree": HeadDrafter(heads, width=TREE_SIZE),
        "lookup": pl.PromptLookup(),
        "auto": pl.AutoDrafter(TREE_SIZE, prior=pl.load_prior(tokenizer)),
    }
    print(f"{'drafter':18}{'guesses per pass':18}{'tokens per pass':17}reply")
    for name, drafter in drafters.items():
        first, *steps = pl.PromptLookupDecoder(model, drafter).steps(prompt, args.max_tokens)
        tokens = [token for step in [first, *steps] for token in step.tokens]
        if [token for token in tokens if token not in model.eos_ids] != reply:
            sys.exit(f"error: {name} changed the reply, which is a bug; please report it")
        n_passes = max(len(steps), 1)  # the first token comes from the prompt's pass
        guesses = sum(len(step.draft.tokens) for step in steps) / n_passes
        print(f"{name:18}{guesses:<18.1f}{(len(tokens) - 1) / n_passes:<17.2f}unchanged")


if __name__ == "__main__":
    try:
        main()
    except (pl.InputError, OSError) as error:
        sys.exit(f"error: {error}")
