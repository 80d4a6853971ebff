"""A drafter that ranks matches by the similarity of the model's hidden states.

    python main.py --drafter examples/similar_states.py:SimilarStates "PROMPT"

Plain lookup takes the first place where the last few tokens occur. This drafter considers every
place where the last token occurs, and copies from the one where the model was in the most similar
state just before that token.
"""

import numpy as np

from prompt_lookup import Draft, HiddenStateDrafter


class SimilarStates(HiddenStateDrafter):
    def __init__(self, n_draft: int = 10) -> None:
        self.n_draft = n_draft

    def propose(self) -> Draft:
        text = self.tokens
        matches = [i for i in range(1, len(text) - 1) if text[i] == text[-1]]
        if not matches:
            return Draft(reason="the last token has no earlier match")
        before_matches = self.hidden_states[np.array(matches) - 1]
        before_last = self.hidden_states[-1]
        similarity = before_matches @ before_last / np.linalg.norm(before_matches, axis=1)
        place = matches[similarity.argmax()] + 1
        guesses = text[place : place + self.n_draft]
        return Draft(guesses, matched=1, origins=range(place, place + len(guesses)))
