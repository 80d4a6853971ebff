"""For `--explain`: why `auto` guessed with no match, or declined to guess with one."""

from prompt_lookup.drafters.budget import Budget
from prompt_lookup.drafters.predictor import Predictor
from prompt_lookup.drafters.tree import Tree


def why_it_guessed(tree: Tree, predictor: Predictor) -> str:
    if tree.draft.probabilities[0] == 1:
        return "the grammar forces the first guess"
    if tree.advice:
        return "lookup was unsure, so the draft model was asked"
    if tree.draft.tokens[0] in (predictor.root.node.children or ()):
        return ""
    if predictor.feedback.is_ready:
        return "no match offers the first guess; earlier logits or the prior suggest it"
    source = "in the prior" if predictor.scorer.uses_prior else "in the text so far"
    return f"the first guess is a token that is common {source}, and its row is cheap"


def why_it_declined(tree: Tree, predictor: Predictor, budget: Budget) -> str:
    if not predictor.root.node.matches:
        return ""
    if not tree.draft.tokens:
        return "there is no room for a guess"
    if budget.needs_plain_timing():
        return "a plain pass is being timed, to learn what a guess costs"
    best = tree.draft.probabilities[0]
    return f"the best guess has a probability of {best:.0%}, too low for its row"
