"""The three prompts of `--report`.

A model wrote them, and the place that they describe is fictional.
"""

_CODE = '''\
class Shelf:
    """The books of a small library, by title."""

    def __init__(self):
        self.copies = {}

    def add(self, title, count=1):
        self.copies[title] = self.copies.get(title, 0) + count

    def lend(self, title):
        if self.copies.get(title, 0) < 1:
            raise KeyError(f"no copy of {title} is left")
        self.copies[title] -= 1

    def titles(self):
        return sorted(title for title, count in self.copies.items() if count)
'''

_ARTICLE = """\
The island's only ferry will run on batteries from next spring, the harbour board said on Tuesday.
The present boat is 41 years old, burns 900 litres of diesel a day, and missed 63 crossings last
year because of repairs. Its successor will carry 24 cars and 150 passengers, and will charge for
eight minutes at each end of the half-hour crossing. The board expects running costs to fall by a
third, but fares will stay as they are until the loan is repaid. Farmers have welcomed a stronger
ramp, which can take a loaded cattle truck. Some residents worry about winter storms, when the
island's power often fails, so the old boat will be kept in reserve for two years.
"""

TASKS = {
    "edit": f"{_CODE}\nRewrite this code with copies renamed to stock. Reply with the code only.",
    "summary": f"{_ARTICLE}\nSummarise this article in one paragraph.",
    "open chat": "I have never grown vegetables. How should I begin, with only a balcony?",
}
