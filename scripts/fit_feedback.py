"""Fit the network in drafters/feedback.py: python -m scripts.fit_feedback {record,fit,check}

record  has a model answer feedback_prompts.txt, and prints every pass as a line of JSON
fit     fits the weights to such recordings, and writes prompt_lookup/data/feedback.json
check   says how well the weights in use predict the picks in a recording

The prompts are model-written, and no figure is reported on them. The rows in a recording depend on
the weights that drafted them, so it helps to record and fit twice. Fitting needs PyTorch.
"""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np

from prompt_lookup import AutoDrafter, Draft, Sampler, Step, Tokenizer, load, load_prior
from prompt_lookup.cli.command import Parser, command
from prompt_lookup.cli.stderr import note
from prompt_lookup.core.likeliest import Likeliest
from prompt_lookup.core.limits import Limits
from prompt_lookup.drafters import feedback
from prompt_lookup.drafters.factory import DrafterFactory
from prompt_lookup.drafters.memory import Memory
from prompt_lookup.engine.engine import Engine
from prompt_lookup.engine.prefix_cache import PrefixCache
from prompt_lookup.engine.request import Request
from prompt_lookup.engine.text import Piece
from prompt_lookup.loading.hub import locate

_PROMPTS = Path(__file__).with_name("feedback_prompts.txt")
_WEIGHTS = Path(__file__).parent.parent / "prompt_lookup" / "data" / "feedback.json"
_SETTINGS = [(7, 0.0), (3, 0.0), (7, 0.7), (11, 0.0), (5, 0.7)]  # guesses and temperature, in turn
_LENGTH = 224
_HIDDEN = 32
_EPOCHS = 24

# The candidates' inputs, the situation, and which candidate was picked, or -1 if none was.
_Example = tuple[np.ndarray, list[float], int]


def _record(name: str, prompts: slice) -> None:
    model, tokenizer = load(name)
    prior = load_prior(tokenizer)

    def keep(reply: dict[str, Any], piece: Piece | Exception) -> None:
        if isinstance(piece, Exception):
            raise piece
        if step := piece.step:
            found = step.output and step.output.likeliest
            read = found and [found.tokens, found.probs]
            reply["passes"].append(
                [step.draft.tokens, step.draft.parents, step.rows, step.tokens, read]
            )
        if piece.finish_reason:
            print(json.dumps(reply), flush=True)

    # Several replies share each pass, which saves time. Each gets a new drafter.
    sizes: list[int] = []
    drafters = DrafterFactory(lambda: AutoDrafter(sizes.pop(0), prior=prior))
    engine = Engine(model, tokenizer, drafters, 4, PrefixCache(10**9))
    for i, text in list(enumerate(_PROMPTS.read_text("utf-8").splitlines()))[prompts]:
        (n_draft, temp) = _SETTINGS[i % len(_SETTINGS)]
        ids = tokenizer.encode_chat(text)
        reply = {"model": name, "temp": temp, "prompt_ids": ids, "passes": []}
        sizes.append(n_draft)
        engine.submit(Request(ids, _LENGTH, Sampler(temp, seed=i)), on_piece=partial(keep, reply))
    while engine.replies:
        engine.step()


class _Noting(feedback.Feedback):
    """Records the evidence that feedback would use, without needing any weights."""

    noted: tuple[list[int], np.ndarray, list[float]] | None = None

    def probs(self, question: feedback.Question) -> dict[int, float]:
        self.noted = self.evidence(question)
        return {}


class _Watched(AutoDrafter):
    def examples(self, step: Step) -> Iterator[_Example]:
        """Yield the evidence that feedback had at each token that this pass picked."""
        noting = self.predictor.feedback
        assert isinstance(noting, _Noting)
        branch = self.predictor.root
        for token in step.tokens:
            noting.noted = None
            self.predictor.after(branch, self.pass_limits)
            if noting.noted and noting.noted[0]:
                tokens, opinions, situation = noting.noted
                picked = tokens.index(token) if token in tokens else -1
                yield feedback.encode(opinions), situation, picked
            branch = branch.extended(token, 1.0)


def _examples(replies: list[Any], with_prior: bool, with_memory: bool) -> Iterator[_Example]:
    prior = load_prior(Tokenizer(locate(replies[0]["model"], False))) if with_prior else None
    memory = Memory() if with_memory else None
    for reply in replies:
        with patch("prompt_lookup.drafters.auto.Feedback", _Noting):
            drafter = _Watched(0, prior=prior, memory=memory)
        drafter.pass_limits = Limits(sampler=Sampler(reply["temp"]))
        first, *passes = reply["passes"]
        drafter.tokens[:] = reply["prompt_ids"] + first[3]
        drafter.on_start(drafter.tokens)
        for guesses, parents, rows, tokens, read in passes:
            logits: Any = SimpleNamespace(likeliest=Likeliest(read[0], read[1], 0.0))
            step = Step(Draft(guesses, parents), rows, tokens, logits)
            yield from drafter.examples(step)
            drafter.tokens.extend(tokens)
            drafter.on_step(step)


def _scores(weights: dict[str, Any], examples: list[_Example]) -> Any:
    """Return the scores of `Feedback.probs`, of the shape (examples, candidates + 1).

    The last column means that no candidate is picked.
    """
    import torch

    most = max(len(inputs) for inputs, _, _ in examples)
    padded = np.zeros((len(examples), most, examples[0][0].shape[1]), np.float32)
    absent = np.ones((len(examples), most), bool)
    for i, (inputs, _, _) in enumerate(examples):
        padded[i, : len(inputs)] = inputs
        absent[i, : len(inputs)] = False
    situations = torch.tensor([situation for _, situation, _ in examples], dtype=torch.float32)
    hidden = torch.from_numpy(padded) @ weights["opinions"]
    hidden = hidden + (situations @ weights["situation"])[:, None]
    scores = (hidden.relu() @ weights["output"]).masked_fill(torch.from_numpy(absent), -1e9)
    return torch.cat([scores, torch.zeros(len(examples), 1)], 1)


def _loss(scores: Any, examples: list[_Example]) -> Any:
    picked = [picked for _, _, picked in examples]
    return -scores.log_softmax(1)[range(len(examples)), picked].mean()


def _fit(replies: list[Any]) -> None:
    """Fit weights that work in a new process, in a warm server, and without the prior."""
    import torch

    examples = [*_examples(replies, True, False), *_examples(replies, True, True)]
    examples += _examples(replies[::3], False, False)
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    size = 256
    shapes = {"opinions": (examples[0][0].shape[1], _HIDDEN), "output": (_HIDDEN,)}
    shapes["situation"] = len(examples[0][1]), _HIDDEN
    weights = {name: (0.1 * torch.randn(shape)).requires_grad_() for name, shape in shapes.items()}
    optimizer = torch.optim.AdamW(weights.values(), weight_decay=0.02)
    steps = _EPOCHS * (len(examples) // size)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps)
    for _ in range(steps):
        some = [examples[i] for i in rng.integers(len(examples), size=size)]
        optimizer.zero_grad()
        _loss(_scores(weights, some), some).backward()
        optimizer.step()
        schedule.step()
    stored = {
        "made by": "python -m scripts.fit_feedback fit",
        "fitted to": f"{len(replies)} replies of {replies[0]['model']}",
        "weights": {
            name: w.detach().double().numpy().round(3).tolist() for name, w in weights.items()
        },
    }
    _WEIGHTS.write_text(json.dumps(stored) + "\n")
    note(f"Fitted to {len(examples):,} picks.")


def _check(replies: list[Any]) -> None:
    import torch

    stored = json.loads(_WEIGHTS.read_bytes())["weights"]
    examples = list(_examples(replies, True, False))
    scores = _scores({name: torch.tensor(values) for name, values in stored.items()}, examples)
    promised, best = scores.softmax(1)[:, :-1].max(1)
    right = best == torch.tensor([picked for _, _, picked in examples])
    print(f"{len(examples):,} picks, with a loss of {_loss(scores, examples):.3f}.")
    for low, high in ((0, 1), (0, 0.2), (0.2, 0.5), (0.5, 1)):
        some = (low < promised) & (promised <= high)
        print(
            f"Best guesses with a probability from {low:.0%} to {high:.0%}: "
            f"{promised[some].mean():.1%} promised, {right[some].float().mean():.1%} right."
        )


@command
def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("job", choices=["record", "fit", "check"])
    parser.add_argument("recordings", nargs="*", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--prompts", nargs=2, type=int, default=[None], metavar=("FROM", "TO"))
    args = parser.parse_args()
    replies = [json.loads(x) for path in args.recordings for x in path.read_bytes().splitlines()]
    if args.job == "record":
        _record(args.model, slice(*args.prompts))
    elif not replies:
        parser.error("name the files that `record` printed")
    else:
        (_fit if args.job == "fit" else _check)(replies)


if __name__ == "__main__":
    main()
