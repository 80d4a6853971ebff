"""Format bench.py's results as tables."""

from collections.abc import Iterator, Sequence
from typing import Any

from prompt_lookup.cli.tables import Table

_Rows = Sequence[dict[str, Any]]


def table_of(rows: _Rows) -> Table:
    def cell(value: Any) -> str:
        return f"{value:.3f}" if isinstance(value, float) else "" if value is None else str(value)

    keys = [key for key, value in rows[0].items() if not isinstance(value, list)]
    return [[key.replace("_", " ") for key in keys], *([cell(r[k]) for k in keys] for r in rows)]


def curve_table(rows: _Rows, *labels: str) -> Table:
    """Show the modelled speed-up at each size, also as a bar."""
    best = max(row["modelled_speedup"] for row in rows)
    headings = {"n_draft": "guesses", "ngram_max": "longest n-gram"}
    table = [[*(headings.get(x, x) for x in labels), "tokens per pass", "modelled speedup", ""]]
    for row in rows:
        figures = (f"{row[key]:.2f}" for key in ("tokens_per_pass", "modelled_speedup"))
        bar = "#" * round(30 * row["modelled_speedup"] / best)
        table.append([*(str(row[label]) for label in labels), *figures, bar])
    return table


def details(results: _Rows, *labels: str) -> Iterator[Table]:
    """Yield the tables that --per-prompt and --by-depth add."""
    for key in ("prompts", "by_depth"):
        rows = [{k: r[k] for k in labels} | row for r in results for row in r.get(key, ())]
        if rows:
            yield table_of(rows)


def run_table(rows: _Rows) -> Table:
    categories = list(rows[0]["by_category"])
    table = [["", "tokens/s", "speed-up (range)", *categories]]
    table[0] += ["tokens/pass", "prompt tokens/s", "peak GB", "changed"]
    for row in rows:
        by_category = row["by_category"]
        per_pass = row["tokens_per_pass"]
        table.append(
            [
                f"{row['engine']}, {row['setting']}",
                f"{row['tokens_per_second']:.1f}",
                "{:.2f} ({:.2f}-{:.2f})".format(row["speedup"], *row["speedup_range"]),
                *(f"{by_category[c]:.2f}" if c in by_category else "" for c in categories),
                f"{per_pass:.2f}" if per_pass else "",
                f"{row['prompt_tokens_per_second']:.0f}",
                f"{row['peak_memory_bytes'] / 1e9:.2f}",
                f"{row['changed_replies']} of {row['replies']}",
            ]
        )
    return table
