"""Pages of --trace, and the data in them."""

import json
import re

from folders import ROOT

FIRST_PAGE = ROOT / "docs" / "trace.html"  # lookup
SHIPPED = ROOT / "docs" / "trace-auto.html"
MARKUP = '</script><img src="x" onerror="document.title=1"> <!-- {{script}}'
PROMPT = f"red green blue pink grey. {MARKUP}"
REPLY = f"red green blue black grey. {MARKUP}"


def data_in(path):
    pattern = r'<script type="application/json" id="trace">(.*?)</script>'
    return json.loads(re.search(pattern, path.read_text("utf-8"))[1])
