"""A page of --trace as a picture: python -m scripts.trace_picture PAGE PICTURE

It shows the accept step of the largest draft in which the model corrected a whole word. It needs
Chromium.
"""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

_CHOICE = """() => {
    const isCorrected = (pass, last = pass.kept_rows.at(-1)) =>
        childrenOf(pass, last).length > 0 && wordOfPick(pass, last).startsWith(" ");
    const size = (pass) => (isCorrected(pass) ? pass.tokens.length : 0);
    const sizes = passes.slice(0, -1).map(size);
    show(sizes.indexOf(Math.max(...sizes)) * STEPS.length + ACCEPT);
}"""


def draw(page_file: Path, picture: Path) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1100, "height": 1000})
        page.goto(page_file.resolve().as_uri())
        page.evaluate(_CHOICE)
        page.screenshot(path=picture)


if __name__ == "__main__":
    draw(*map(Path, sys.argv[1:]))
