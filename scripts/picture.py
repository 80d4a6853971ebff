"""Draw a terminal's text as SVG: make -s demo 2>&1 | python scripts/picture.py > docs/demo.svg"""

import re
import sys
from html import escape

WIDTH = 860
LINE = 19
MARGIN = 20


def draw(output: str) -> str:
    lines = [""]
    # Splitting leaves the green runs at the odd places.
    for i, run in enumerate(re.split(r"\x1b\[(?:32|0)m", output.rstrip())):
        first, *rest = (
            f'<tspan fill="#56d364">{text}</tspan>' if i % 2 else text
            for text in escape(run).split("\n")
        )
        lines[-1] += first
        lines += rest
    texts = [
        f'<text x="{MARGIN}" y="{MARGIN + LINE * i - 5}" xml:space="preserve">{line}</text>'
        for i, line in enumerate(['<tspan fill="#79c0ff">$ make demo</tspan>', *lines], 1)
    ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" '
            f'height="{2 * MARGIN + LINE * len(texts)}" fill="#f0f3f6" font-size="14" '
            'font-family="Menlo, DejaVu Sans Mono, monospace">',
            '<rect width="100%" height="100%" rx="8" fill="#161b22"/>',
            *texts,
            "</svg>",
        ]
    )


if __name__ == "__main__":
    print(draw(sys.stdin.read()))
