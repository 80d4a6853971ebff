"""Fit `auto`'s starting weights: python bench.py fit-auto REPLIES TOKENIZER_MODEL

It prints them for prompt_lookup/drafters/scoring.py. They are logistic regressions, of whether the
model picked a token that some match voted for. Only the replies that `is_for_fitting` names are
read; `--held-out FILE` writes the others there, to report figures on. With `--conversations`, it
fits only the three weights for earlier replies, to the first third of each such file.
"""

from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.replay import Recording, read_curves, read_replies, replay
from prompt_lookup import AutoDrafter, Tokenizer, load_prior
from prompt_lookup.cli.command import Parser
from prompt_lookup.drafters.matches import Node
from prompt_lookup.drafters.memory import Memory
from prompt_lookup.drafters.prior import Prior
from prompt_lookup.drafters.scoring import WITH_PRIOR, WITHOUT_PRIOR, Scorer, Weights

_RIDGE = 1.0  # keeps a feature that the replies never show at 0


def is_for_fitting(line: int) -> bool:
    """Select every third pair of lines.

    A pair is the two turns of a chat, which belong together.
    """
    return line // 2 % 3 == 0


def examples(
    replies: list[Recording], prior: Prior | None, memory: Memory | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the features of each candidate at each token of the replies, and whether it was
    picked.
    """
    seen: list[tuple[tuple[float, ...], bool]] = []
    learn = Scorer.learn

    def noting(scorer: Scorer, node: Node, token: int) -> None:
        seen.extend((x.features, guess == token) for guess, x in (node.children or {}).items())
        learn(scorer, node, token)

    with patch.object(Scorer, "learn", noting):
        replay(replies, AutoDrafter, read_curves()["flat"], n_draft=0, prior=prior, memory=memory)
    # there are fewer features where the prior is not trusted
    most = max(len(features) for features, _ in seen)
    features, picked = zip(*(x for x in seen if len(x[0]) == most), strict=True)
    return np.array(features, float), np.array(picked, float)


def fit(features: np.ndarray, picked: np.ndarray, fixed: np.ndarray | int = 0) -> np.ndarray:
    """Fit a logistic regression by Newton's method.

    `fixed` is the part of each score from other weights.
    """
    weights = np.zeros(features.shape[1])
    for _ in range(20):
        probs = 1 / (1 + np.exp(-features @ weights - fixed))
        slope = features.T @ (picked - probs) - _RIDGE * weights
        curvature = (features.T * probs * (1 - probs)) @ features
        weights += np.linalg.solve(curvature + _RIDGE * np.eye(len(weights)), slope)
    return weights


def fit_for_memory(paths: list[Path], prior: Prior | None) -> np.ndarray:
    thirds = [replies[: len(replies) // 3] for replies in map(read_replies, paths)]
    found = [examples(replies, prior, Memory()) for replies in thirds]
    features, picked = (np.concatenate(each) for each in zip(*found, strict=True))
    weights = np.array(WITH_PRIOR if prior else WITHOUT_PRIOR)[: features.shape[1]]
    free = np.array(["remembered" in name for name in Weights._fields[: len(weights)]])
    weights[free] = fit(features[:, free], picked, features[:, ~free] @ weights[~free])
    return weights


def main(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("replies", type=Path)
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("--held-out", type=Path, metavar="FILE")
    parser.add_argument("--conversations", type=Path, nargs="+", metavar="FILE")
    args = parser.parse_args(arguments)
    replies = [reply for i, reply in enumerate(read_replies(args.replies)) if is_for_fitting(i)]
    priors = {"WITHOUT_PRIOR": None, "WITH_PRIOR": load_prior(Tokenizer(args.tokenizer))}
    for name, prior in priors.items():
        if args.conversations:
            weights = fit_for_memory(args.conversations, prior)
        else:
            weights = fit(*examples(replies, prior))
        print(f"{name} = Weights({', '.join(f'{x:.2f}' for x in weights)})")
    if args.held_out:
        lines = filter(bytes.strip, args.replies.read_bytes().splitlines(keepends=True))
        args.held_out.write_bytes(b"".join(x for i, x in enumerate(lines) if not is_for_fitting(i)))
