"""What the guards let through, and what needs permission. No model is run."""

import cProfile
import json
import pstats
import random
import re

import pytest

from folders import ROOT
from prompt_lookup.editing.document import Document
from prompt_lookup.editing.guards import findings
from prompt_lookup.editing.lines import TOKEN

FILES = {
    "a.js": (ROOT / "examples/retry.js").read_text(),
    "a.py": '''# Copyright the shop. All rights reserved.
import os

RATE = 3


@audited
def refund(user, order):
    """Give the money back, and tell the user.

    Only an admin may recieve this right.
    """
    require_admin(user)
    amount = order.paid - order.fees  # never the fees
    if amount > 0 and order.is_paid:
        ledger.add(order, amount, "refund")
        print("sent")
    count += 1
    return bank.send(order.account, amount)
''',
    "a.yaml": "# Teh settings\nurl: http://old.example.com/a\n"
    "retries: 3\nhosts:\n  - alpha\n  - beta\n",
    "a.md": "# Notes\n\nThe tide comes in twice a day. "
    "It is the the moon that pulls it.\nBoats wait.\n",
    "A.java": "class A {\n  private static synchronized int f(int n) {\n    return n;\n  }\n}\n",
}


def judged(name, old, new, instruction):
    assert old in FILES[name]
    documents = (Document(name, x.encode()) for x in (FILES[name], FILES[name].replace(old, new)))
    return findings(*documents, instruction)


@pytest.mark.parametrize(
    "name, old, new, instruction",
    [
        ("a.js", "var ", "let ", "Use let in place of var."),
        ("a.js", "new Error", "new TypeError", "Throw a TypeError in place of an Error."),
        ("a.js", "delay", "pause", "Rename delay to pause."),
        ("a.js", "delay", "pause", "把delay重命名为pause。"),
        ("a.js", "fetch(url, options);", "fetch(\n  url,\n  options,\n);", "Format."),
        ("a.py", "recieve", "receive", "Fix the spelling."),
        ("a.py", "RATE = 3", "RATE = 4.5", "Change RATE from 3 to 4.5."),
        ("a.py", "RATE = 3", "RATE = 40", "Raise the rate to 40."),
        ("a.py", "(user, order):", "(user: User, order: Order) -> int:", "Add type hints."),
        ("a.py", "user", "customer", "Rename user to customer."),
        ("a.py", "bank.send", "bank.wire", "Rename the method send to wire."),
        ("a.py", "    count += 1\n", "    if DEBUG:\n        count += 1\n", "Only in debugging."),
        ("a.py", "account, amount)", "account)", "Make (order.account, amount) (order.account)"),
        ("a.py", "back, and tell the user.", "back,\n    and tell the user.", "Wrap it."),
        ("a.yaml", "Teh", "The", "Fix the spelling."),
        ("a.yaml", "old.example.com/a", "new.org", "Replace old.example.com/a with new.org."),
        ("a.yaml", "beta", "gamma", "Change beta to gamma."),
        ("a.md", "day. It", "day.\nIt", "One sentence on a line."),
        ("a.md", "Boats", "Ships", "Say ships in place of boats."),
        ("A.java", "private", "public", "Make it public, and not private."),
    ],
)
def test_an_edit_in_which_every_token_survives_passes(name, old, new, instruction):
    found = judged(name, old, new, instruction)
    assert not found.faults + found.doubts + found.losses


@pytest.mark.parametrize(
    "name, old, new, loss",
    [
        ("a.py", "    require_admin(user)\n", "", "line 13 would be removed"),
        ("a.py", "require_admin(user)", "log(user)", "line 13 would be changed"),
        ("a.py", "@audited\n", "", "line 7 would be removed"),
        ("a.py", "amount > 0 and ", "", "line 15 would be changed"),
        ("a.py", '"refund"', '"fund"', "line 16 would be changed"),
        ("a.py", "RATE = 3", "RATE = 4", "line 4 would be changed"),
        ("a.py", "  # never the fees", "", "line 14 would be changed"),
        ("a.py", "# never", "# ever", "line 14 would be changed"),
        ("a.py", "    count += 1\n", "    # count += 1\n", "line 18 would be commented out"),
        ("a.py", "    count += 1\n", '    """\n    count += 1\n    """\n', "commented out"),
        ("a.py", "import os\n\nRATE = 3\n", "RATE = 3\n\nimport os\n", "would be moved"),
        ("a.js", "await response", "response", "would be changed"),
        ("A.java", "static synchronized", "static", "line 2 would be changed"),
        ("a.yaml", "  - beta\n", "", "line 6 would be removed"),
        ("a.yaml", "beta", "count", "line 6 would be changed"),
        ("a.yaml", "retries", "retires", "line 3 would be changed"),
        ("a.md", "Boats wait.", "Boats wait,", "line 4 would be changed"),
        ("a.md", "moon", "moan", "line 3 would be changed"),
    ],
)
@pytest.mark.parametrize(
    "instruction", ["Fix the spelling.", "Document count, beta and require_admin."]
)
def test_a_lost_token_needs_permission_even_if_it_is_named(name, old, new, loss, instruction):
    found = judged(name, old, new, instruction)
    assert loss in " ".join(found.losses) and not found.faults


REAL_FILES = ["decoder.py", "examples/retry.js", "README.md", "pyproject.toml", "Makefile"]
REAL_FILES += ["benchmarks/cost_curves.json", ".github/workflows/test.yml"]


@pytest.mark.parametrize("name", REAL_FILES)
def test_random_tokens_never_leave_a_real_file_without_permission(name):
    """Delete a few tokens, beside insertions and a rename that the instruction spells out."""
    text, draw = (ROOT / name).read_text()[:4000], random.Random(name)
    old = Document(name, text.encode())
    tokens = list(TOKEN.finditer(text))
    words = [token[0] for token in tokens if token[0].isidentifier()]
    for _ in range(25):
        start = draw.randrange(len(tokens))
        gone = tokens[start : start + draw.choice([1, 1, 2, 9])]
        new = f"{text[: gone[0].start()]} {text[gone[-1].end() :]}\nqqq\n"
        word = draw.choice(words)
        new = re.sub(rf"\b{word}\b", "renamed", new)
        instruction = f"Rename {word} to renamed, and keep {gone[0][0]}"
        assert findings(old, Document(name, new.encode()), instruction).losses, gone


@pytest.mark.parametrize("seed", range(5))
def test_insertions_alone_lose_nothing_however_repetitive_the_text(seed):
    """Explore insertions into text with only four symbols, which has many possible alignments."""
    draw = random.Random(seed)
    old = draw.choices("ab,\n", k=300)
    new = [x for token in old for x in [*draw.choices("ab,\n", k=draw.choice([0, 0, 3])), token]]
    documents = (Document("a.txt", " ".join(each).encode()) for each in (old, new))
    assert not findings(*documents, "Add to it.").losses


def test_a_refusal_names_every_line():
    old = "".join(f"x{i} = f(n, {i})\n" for i in range(10))
    new = old.replace("n,", "m,").replace("= f(", "= -f(").replace("-f(m, 4)", "f(m, 4)")
    found = findings(Document("a.py", old.encode()), Document("a.py", new.encode()), "n -> m")
    assert found.doubts == ["lines 1-4, 6-10 would change by more than the rename"]


@pytest.mark.parametrize(
    "name, old, good, bad",
    [
        ("a.json", '{\n// why\n"a": 1,\n"b": 2}', '"a": 3,', '"a": 3,,'),
        ("a.py", 'print "old"\nb = {\n"a": 1,\n}', '"a": 3,', '"a": (3,'),
    ],
)
def test_a_file_that_did_not_parse_cannot_hide_a_new_error(name, old, good, bad):
    def doubts(line):
        new = Document(name, old.replace('"a": 1,', line).encode())
        return findings(Document(name, old.encode()), new, "Change 1 to 3.").doubts

    assert "cannot be checked" in doubts(bad)[0] and not doubts(good)


def test_the_work_grows_in_proportion_to_the_file():
    def n_calls(n_rows):
        old = json.dumps([{"id": i, "active": True} for i in range(n_rows)], indent=0)
        documents = [Document("a.json", x.encode()) for x in (old, old.replace("true", "false"))]
        with cProfile.Profile() as profile:
            assert findings(*documents, "Deactivate all.").losses
        return pstats.Stats(profile).total_calls

    assert n_calls(800) < 5 * n_calls(200)


def test_await_with_no_async_is_a_syntax_error():
    assert "await outside" in judged("a.js", "async function", "function", "Tidy up.").faults[0]


RENAMED = "def isdir(path):\n{}    if path:\n        path.check()\n{}    return stat(path)\n"


@pytest.mark.parametrize(
    "new, is_right",
    [
        (RENAMED.format("", ""), True),
        (RENAMED.format("    # A folder?\n", ""), True),
        ("import os\n" + RENAMED.format("", ""), False),
        (RENAMED.format("    path = path.lower()\n", ""), False),
        (RENAMED.format("    return False\n", ""), False),
        (RENAMED.format("    for path in path:\n        pass\n", ""), False),
        (RENAMED.format("", "    "), False),
        (RENAMED.format("", "").replace("(path):", "(path: str):"), False),
        (
            "def isdir(path):\n    s = path\n    if s:\n        s.check()\n    return stat(s)\n",
            False,
        ),
    ],
)
def test_a_rename_is_only_a_rename(new, is_right):
    old = RENAMED.format("", "").replace("path", "s")
    documents = (Document("a.py", text.encode()) for text in (old, new))
    found = findings(*documents, "Rename the parameter s to path in isdir.")
    assert bool(found.doubts) != is_right and not found.faults + found.losses


def test_a_swap_of_two_words_alters_no_other_line_but_may_add_one():
    old = FILES["a.js"]
    new = old.replace("var ", "let ")

    def doubts(text):
        documents = (Document("a.js", x.encode()) for x in (old, text))
        return findings(*documents, "Use let in place of var.").doubts

    assert doubts(new.replace("< 500", "<= 500")) and not doubts(f'"use strict";\n{new}')


@pytest.mark.parametrize(
    "instruction", ["Add a docstring.", "Füge einen Kommentar ein.", "添加注释"]
)
def test_code_in_place_of_a_comment_is_in_doubt(instruction):
    assert judged(
        "a.py", "    count += 1\n", "    count += 1\n    print(count)\n", instruction
    ).doubts
    assert not judged(
        "a.py", "    count += 1\n", "    count += 1  # one more\n", instruction
    ).doubts
