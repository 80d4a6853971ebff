"""Turn write_corpus.py's output into the prior's corpus: python -m scripts.pack_corpus FILE...

It writes prompt_lookup/data/corpus.txt.xz, and the label that says how that was made.
"""

import json
import lzma
import re
import sys
from collections import Counter
from pathlib import Path

from prompt_lookup.drafters.stored.prior import SEPARATOR

_DATA = Path(__file__).parent.parent / "prompt_lookup" / "data"
_MOST_BYTES = 1_500_000
# A reply that matches is left out whole, since a model may have memorized a real address.
CONTACT = re.compile(
    r"https?:|www\.|[\w.]+@\w+\.\w|(?<![\w.])@[A-Z]\w+|\w\.(com|org|net|edu|gov|io|co\.uk)\b"
    r"|\b\d{1,3}(\.\d{1,3}){3}\b|\d{3}\)?[-. ]\d{3}[-. ]?\d{4}|\b\d{3}-\d{4}\b|\b1-8\d\d-"
    r"|\+\d{1,3}[ -]\(?\d+\)?[ -]\d{3}|\b[A-Z]{2},? \d{5}\b|P\.? ?O\.? Box"
    r"|\b\d+\w?,? ([A-Z]\w+ ){1,3}(St|Street|Ave|Avenue|Rd|Road|Lane|Blvd|Boulevard|Drive|Way)\b"
)
_LABEL = """# The prior's corpus

`corpus.txt.xz` is **model-written**: no person wrote or checked it, and much in it is untrue. It is
only counted, to guess likely next tokens, and never changes a reply.

`scripts/write_corpus.py` had the models below answer requests made from
`scripts/corpus_requests.toml`, and `scripts/pack_corpus.py` packed the replies. It drops those that
loop, and those with anything like an address or contact details. No benchmark prompt or recorded
reply was used. The text is UTF-8, with a form feed between replies. The models are Hugging Face's,
under the Apache 2.0 licence. A seed gives the same requests again, but not the same replies.

| `--model` | `--seed` | `--replies` | Replies kept | Their tokens |
|---|---|---|---|---|
"""


def is_fit(reply: str) -> bool:
    words = reply.split()
    phrases = list(zip(words, words[1:], words[2:], words[3:], strict=False))
    loops = len(set(phrases)) < 0.6 * len(phrases)
    return bool(phrases) and not (loops or CONTACT.search(reply) or SEPARATOR in reply)


def pack(paths: list[str]) -> None:
    replies: dict[str, None] = {}
    written, kept, tokens = (Counter[tuple[str, int]]() for _ in range(3))
    for line in (line for path in paths for line in Path(path).read_bytes().splitlines()):
        record = json.loads(line)
        run = (record["model"], record["seed"])
        reply = record["reply"].strip().rstrip("\ufffd")
        written[run] += 1
        if is_fit(reply) and reply not in replies:
            replies[reply] = None
            kept[run] += 1
            tokens[run] += record["tokens"]
    packed = lzma.compress(SEPARATOR.join(replies).encode(), preset=6 | lzma.PRESET_EXTREME)
    if len(packed) > _MOST_BYTES:
        sys.exit(f"error: the corpus would take {len(packed):,} bytes; pack fewer replies")
    rows = [f"| {r[0]} | {r[1]} | {written[r]} | {kept[r]:,} | {tokens[r]:,} |\n" for r in written]
    (_DATA / "corpus.txt.xz").write_bytes(packed)
    (_DATA / "README.md").write_text(_LABEL + "".join(rows))
    print(f"{len(replies):,} replies, {tokens.total():,} tokens, {len(packed):,} bytes")


if __name__ == "__main__":
    pack(sys.argv[1:])
