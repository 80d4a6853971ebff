"""`bench.py replay`: score each drafter, at each size, on a file of recorded replies."""

from argparse import Namespace
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import product
from math import inf
from pathlib import Path
from typing import Any

import prompt_lookup as pl
from benchmarks.replay import Host, Recording, Score, read_curves, read_replies, replay
from prompt_lookup.cli.drafting import find_drafter, source_ids
from prompt_lookup.cli.stderr import note
from prompt_lookup.cli.texts import read_files
from prompt_lookup.core.errors import InputError, writing
from prompt_lookup.drafters.factory import named_arguments
from prompt_lookup.drafters.memory import Memory
from prompt_lookup.loading.hub import locate

Result = dict[str, Any]


def score_all(args: Namespace) -> list[Result]:
    """Return one result for each drafter and size. This may fill in `args.tokenizer`."""
    drafters = list(dict.fromkeys(args.drafters or ["auto"]))
    _check_flags(args, drafters)
    curves = read_curves(args.cost_curves)
    replies = read_replies(args.file)
    if (curve := args.curve or next(iter(curves))) not in curves:
        raise InputError(f"there is no curve {curve}; use {', '.join(curves)}")
    trials = []
    for name, ngram_max, n_draft in product(
        drafters, args.ngram_sizes or [args.ngram_max], args.sizes or [args.n_draft]
    ):
        sizes = {"ngram_max": ngram_max, "n_draft": n_draft}
        kind, options = find_drafter(name, vars(args) | sizes)
        if "model" in named_arguments(kind, None, None):
            raise InputError(f"{name} needs the model, and a replay has none; use bench.py run")
        trials.append((name, sizes, kind, options))

    wants_prior = "auto" in drafters and not args.no_prior
    needed = any(named_arguments(kind, None, None) for _, _, kind, _ in trials)
    needed = needed or bool(args.draft_from or args.draft_model)
    tokenizer = _tokenizer(args, replies) if wants_prior or needed or args.tokenizer else None
    if needed and not tokenizer:
        raise InputError("this needs the text of the replies, which are ids; add --tokenizer")
    if wants_prior and not tokenizer:
        note("auto runs without its prior here, which weakens it; add --tokenizer to turn that on.")
    sources = []
    prior = draft_model = None
    if tokenizer:
        sources = [source_ids(file.text, tokenizer) for file in read_files(args.draft_from)]
        prior = pl.load_prior(tokenizer) if wants_prior else None
        draft_model = args.draft_model and pl.load_draft_model(args.draft_model, tokenizer)

    host = Host(args.pass_ms or inf, args.idle_ms, args.sampling_ms)
    results = []
    for name, sizes, kind, options in trials:
        options |= named_arguments(kind, None, tokenizer)
        options |= {"prior": prior, "draft_model": draft_model} if name == "auto" else {}
        options |= {"model": draft_model} if name == "model" else {}
        options |= {"memory": Memory()} if name == "auto" and args.remember else {}
        scores = replay(replies, kind, curves[curve], sources, host, **options)
        total = sum(scores, Score())
        result = {"drafter": name, "curve": curve} | {key: sizes[key] for key in swept(args)}
        results.append(result := result | total.figures())
        if args.per_prompt:
            result["prompts"] = [
                {"prompt": i, "category": reply.category, **score.figures()}
                for i, (reply, score) in enumerate(zip(replies, scores, strict=True), 1)
            ]
        if args.by_depth:
            result["by_depth"] = total.depths.rows()
    return results


def swept(args: Namespace) -> list[str]:
    """Return the names of the sizes that differ from result to result."""
    return ["ngram_max"] * bool(args.ngram_sizes) + ["n_draft"] * bool(args.sizes)


def _check_flags(args: Namespace, drafters: Sequence[str]) -> None:
    if args.sizes and args.n_draft is not None:
        raise InputError("--sizes takes the place of --n-draft; drop one of them")
    if args.ngram_sizes and args.ngram_max is not None:
        raise InputError("--ngram-sizes takes the place of --ngram-max; drop one of them")
    if args.remember and "auto" not in drafters:
        raise InputError("only auto remembers; add --drafter auto, or drop --remember")
    if args.draft_model and not {"auto", "model"} & set(drafters):
        raise InputError("add --drafter auto or --drafter model, or drop --draft-model")
    if (args.idle_ms or args.sampling_ms) and not args.pass_ms:
        raise InputError("--idle-ms and --sampling-ms need --pass-ms; add it")
    if args.picture and not args.sizes:
        raise InputError("--picture plots the results against the draft length; add --sizes")
    if args.picture and not find_spec("matplotlib"):
        raise InputError("--picture needs matplotlib; run: pip install matplotlib")
    if args.picture and args.picture.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise InputError("--picture cannot write that format; name a .svg, .png or .pdf file")


def _tokenizer(args: Namespace, replies: Sequence[Recording]) -> pl.Tokenizer | None:
    """Load --tokenizer, or else the tokenizer of the one model that wrote all the replies."""
    models = {reply.model for reply in replies}
    if not (name := args.tokenizer or (models.pop() if len(models) == 1 else None)):
        return None
    try:
        tokenizer = pl.Tokenizer(Path(name) if Path(name).is_file() else locate(name, False))
        if max(max(r.prompt_ids, default=0) for r in replies) > max(tokenizer.vocabulary.values()):
            raise InputError(f"{name} lacks some ids of {args.file}; use their tokenizer")
    except InputError:
        if args.tokenizer:
            raise
        return None  # the caller reports that the prior is off
    args.tokenizer = name
    return tokenizer


def draw(results: Sequence[Result], picture: Path) -> None:
    """Plot the results against the draft length, with a line for each drafter and n-gram size."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    lines: dict[str, list[Result]] = {}
    for result in sorted(results, key=lambda result: result["n_draft"]):
        size = f", n-grams up to {result['ngram_max']}" if "ngram_max" in result else ""
        lines.setdefault(result["drafter"] + size, []).append(result)
    titles = {
        "tokens_per_pass": "Tokens per pass",
        "modelled_speedup": f"Modelled speed-up on the curve {results[0]['curve']}",
    }
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False}):
        figure = Figure(figsize=(9, 3.6), layout="constrained")
        for axes, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
            for label, points in lines.items():
                lengths = [point["n_draft"] for point in points]
                axes.plot(lengths, [point[key] for point in points], marker=".", label=label)
            axes.set(title=title, xlabel="draft length (guesses per pass)", xticks=lengths)
        figure.axes[0].legend(frameon=False)
        metadata = {"Creator": None, "Date": None} if picture.suffix == ".svg" else None
        with writing(picture, "give --picture another path"):
            figure.savefig(picture, metadata=metadata)
