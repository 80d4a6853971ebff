"""`--report`: print the results of measuring/survey.py as Markdown or JSON."""

import json
import os
import re
from importlib.util import find_spec
from typing import Any

import mlx.core as mx

from prompt_lookup.cli.inputs import load_model
from prompt_lookup.cli.settings import ReportSettings
from prompt_lookup.cli.stderr import note, release_notes, say
from prompt_lookup.cli.tables import print_table, spread
from prompt_lookup.core.runner import Runner
from prompt_lookup.loading.hub import default_model
from prompt_lookup.measuring.survey import measure
from prompt_lookup.measuring.timing import load_mlx_lm
from prompt_lookup.runners.load import load_draft_model, locate_any
from prompt_lookup.system import machine

_SHOWN = (1, 2, 3, 4, 6, 8, 9, 12, 16, 17, 24, 32)  # row counts in the table of costs


def run(args: ReportSettings) -> int:
    model, tokenizer = load_model(args)
    release_notes()
    report = {
        "hardware": machine.hardware() | machine.details(),
        "versions": machine.versions("mlx-lm"),
        "model": _describe(args, model),
        "back_end": model.traits.back_end,
        "features": model.features,
    }
    peers = _peers(args)
    draft_model = None
    if args.draft_model:
        draft_model = load_draft_model(args.draft_model, tokenizer, args.dtype, args.pure_mlx)
        report["draft_model"] = _public_name(args.draft_model)
    report |= measure(model, tokenizer, args.max_tokens, peers, draft_model)
    if args.json:
        print(json.dumps(report))
    else:
        _print_setup(report)
        _print_checks(report)
        _print_costs(report)
        _print_gains(report, args.max_tokens)
    if not report["passed"]:
        say("error: a check failed, so drafts may change replies here; please report this page")
    return 0 if report["passed"] else 1


def _public_name(name: str) -> str:
    """Return the name of a repo, or a placeholder for a folder, whose name may be private."""
    is_repo = re.fullmatch(r"[\w.-]+/[\w.-]+", name) and not os.path.lexists(name)
    return name if is_repo else "a local folder"


def _describe(args: ReportSettings, model: Runner) -> dict[str, Any]:
    name = _public_name(str(args.model or default_model()))
    sizes = ("hidden_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
    known = {size: value for size, value in vars(model.args).items() if size in sizes}
    known["layers"] = model.traits.n_layers
    return {"name": name, "weights": model.traits.formats, **known}


def _peers(args: ReportSettings) -> dict[str, Any]:
    """Return mlx-lm as a peer if there is a GPU.

    On a CPU it takes minutes for one reply, which says nothing about a Mac.
    """
    if args.distributed or not (find_spec("mlx_lm") and machine.has_gpu()):
        return {}
    if 2.5 * mx.get_active_memory() > 0.7 * 2**30 * machine.details()["memory_gb"]:
        note("Leaving out mlx-lm, since a second copy of the weights would not fit.")
        return {}
    try:
        return {"mlx-lm": load_mlx_lm(locate_any(args.model), args.dtype)}
    except Exception as error:
        note(f"Leaving out mlx-lm, which cannot read this model ({type(error).__name__}).")
        return {}


def _print_setup(report: dict[str, Any]) -> None:
    computer = report["hardware"]
    model = dict(report["model"])
    chip = ", ".join(filter(None, dict.fromkeys([computer["cpu"], computer["gpu"]])))
    name = model.pop("name")
    weights = model.pop("weights")
    print("## mlx-prompt-lookup report\n")
    print(f"- Chip: {chip}, {computer['threads']} threads, {computer['memory_gb']:.0f} GB")
    print(f"- System: {computer['system'].replace('Darwin', 'macOS')} {computer['release']}")
    print(f"- Versions: {', '.join(f'{k} {v}' for k, v in report['versions'].items())}")
    print(f"- Model: {name}, {weights}; {', '.join(f'`{k}` {v}' for k, v in model.items())}")
    if "draft_model" in report:
        print(f"- Draft model: {report['draft_model']}")
    print(f"- Back end: {report['back_end']}")
    each = (f"{name} {'yes' if has else 'no'}" for name, has in report["features"].items())
    print(f"- This model gets: {', '.join(each).replace('_', ' ')}")


def _print_checks(report: dict[str, Any]) -> None:
    print(f"\n### Is it right here? {'Yes' if report['passed'] else 'No'}\n")
    print("Passes of 4, 8, 16 and 32 rows, against the same rows fed one by one:\n")
    table = [["Draft", "Context", "Largest difference in a logit", "Limit", "Result"]]
    for check in report["rows"]:
        figures = [_number(check[key], ".3g") for key in ("largest_difference", "limit")]
        result = "passed" if check["passed"] else "**FAILED**"
        table.append([check["shape"], f"{check['context']:,}", *figures, result])
    print_table(table)
    same = [check for check in report["replies"] if check["verdict"] == "same"]
    print(f"\nWhole replies that equal plain decoding: {len(same)} of {len(report['replies'])}.")
    for check in (check for check in report["replies"] if check not in same):
        print(
            f"- {check['task']}, with `{check['drafter']}`: a {check['verdict']} at token "
            f"{check['position']}, with a logit gap of {_number(check['logit_gap'], '.3g')}."
            + ("" if check["passed"] else " **FAILED**")
        )


def _print_costs(report: dict[str, Any]) -> None:
    if curves := report["cost_curves"]:
        print("\n### What does a pass cost here?\n")
        print(f"A pass of one row takes {report['pass_ms']:.1f} ms. Relative to that:\n")
        rows = [[name, *(f"{curve[n]:.2f}" for n in _SHOWN)] for name, curve in curves.items()]
        print_table([["Rows", *map(str, _SHOWN)], *rows])
        print(f"\nFor `bench.py replay --cost-curves`:\n\n```json\n{json.dumps(curves)}\n```")


def _print_gains(report: dict[str, Any], limit: int) -> None:
    print("\n### What do I gain?\n")
    print(f"Greedy replies of up to {limit} tokens, interleaved. The host's time in a pass")
    print("runs from its logits to the start of the next, and the device has nothing queued.\n")
    table = [["Task", "Decoding", "Tokens/s", "Speed-up (range)", "Tokens/pass"]]
    table[0] += ["Host, ms/pass", "Host's share"]
    for gain in report["gains"]:
        figures = [f"{gain['tokens_per_second']:.1f}", spread(gain["speedups"])]
        figures += [_number(gain[key], ".2f") for key in ("tokens_per_pass", "host_ms")]
        figures += [_number(gain["host_share"], ".1%")]
        table.append([gain["task"], gain["engine"], *figures])
    print_table(table)


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
