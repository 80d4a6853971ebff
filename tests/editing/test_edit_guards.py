"""What the guards let through, and what needs leave. No model is run."""

import random

import pytest

from folders import ROOT
from prompt_lookup.editing.document import Document
from prompt_lookup.editing.guards import findings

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
        ("a.js", "var ", "const ", "Modernise it."),
        ("a.js", "new Error", "new TypeError", "Throw a TypeError in place of an Error."),
        ("a.js", "delay", "pause", "Rename delay to pause."),
        ("a.js", "Request failed with status ", "HTTP ", "Shorten the message."),
        (
            "a.js",
            "fetch(url, options);",
            "fetch(\n        url,\n        options,\n      );",
            "Format.",
        ),
        ("a.py", "recieve", "receive", "Fix the spelling."),
        ("a.py", "RATE = 3", "RATE = float(os.environ['RATE'])", "Read it from the environment."),
        ("a.py", "(user, order):", "(user: User, order: Order) -> int:", "Add type hints."),
        ("a.py", "amount", "total", "Use better names."),
        ("a.py", "user", "customer", "Rename user to customer."),
        ("a.py", "bank.send", "bank.wire", "Rename the method send to wire."),
        (
            "a.py",
            "    count += 1\n",
            "    if DEBUG:\n        count += 1\n",
            "Count only when debugging.",
        ),
        ("a.py", "import os\n\nRATE = 3\n", "RATE = 3\n\nimport os\n", "Move the import."),
        ("a.py", "paid - order.fees", "fees - order.paid", "Turn it round."),
        ("a.py", "back, and tell the user.", "back,\n    and tell the user.", "Wrap it."),
        ("a.yaml", "Teh", "The", "Fix the spelling."),
        ("a.yaml", "http://old.example.com/a", "https://new.org", "Use the new address."),
        ("a.yaml", "beta", "gamma", "Change beta to gamma."),
        ("a.md", "the the", "the", "Fix the grammar."),
        ("a.md", "day. It", "day.\nIt", "One sentence on a line."),
        ("A.java", "private", "public", "Make it public, and not private."),
    ],
)
def test_a_change_that_loses_nothing_passes(name, old, new, instruction):
    found = judged(name, old, new, instruction)
    assert not found.faults + found.doubts + found.losses


@pytest.mark.parametrize(
    "name, old, new, loss",
    [
        ("a.py", "    require_admin(user)\n", "", "line 13"),
        ("a.py", "require_admin(user)", "log(user)", "require_admin()"),
        ("a.py", "    count += 1\n", "    done = True\n    print(done)\n", "line 18"),
        ("a.py", "@audited\n", "", "line 7"),
        ("a.py", "amount > 0 and ", "", "amount and"),
        ("a.py", ', "refund")', ")", "a string"),
        ("a.py", "  # never the fees", "", "comments on line 14"),
        ("a.py", "# Copyright the shop. All rights reserved.", "# Refunds.", "comments on line 1"),
        ("a.py", "    Only an admin may recieve this right.\n", "", "comments on line 11"),
        ("a.py", "    count += 1\n", '    """\n    count += 1\n    """\n', "line 18"),
        ("a.js", "await response", "response", "await"),
        ("A.java", "static synchronized", "static", "synchronized"),
        ("A.java", "private", "public", "private"),
        ("a.yaml", "retries: 3\n", "", "line 3"),
        ("a.yaml", "  - beta\n", "", "line 6"),
        ("a.md", "Boats wait.\n", "", "line 4"),
        ("a.md", "The tide comes in twice a day. ", "", "tide comes"),
    ],
)
@pytest.mark.parametrize(
    "instruction", ["Fix the spelling.", "Document count, require_admin, beta."]
)
def test_a_loss_needs_leave_even_if_it_is_named(name, old, new, loss, instruction):
    found = judged(name, old, new, instruction)
    assert loss in " ".join(found.losses) and not found.faults


def test_await_with_no_async_is_a_syntax_error():
    assert "await outside" in judged("a.js", "async function", "function", "Tidy up.").faults[0]


@pytest.mark.parametrize("name", FILES)
def test_no_line_with_a_word_can_go_unnoticed_beside_another_change(name):
    lines, draw = FILES[name].splitlines(), random.Random(name)
    for gone in (i for i, line in enumerate(lines) if any(map(str.isalnum, line))):
        kept = [x + " " * draw.randrange(2) for i, x in enumerate(lines) if i != gone]
        kept.insert(draw.randrange(len(kept)), "")
        old, new = (Document(name, "\n".join(x).encode()) for x in (lines, kept))
        found = findings(old, new, lines[gone])
        assert found.faults or found.losses, lines[gone]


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
