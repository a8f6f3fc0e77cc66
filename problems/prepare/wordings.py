"""Thousands of ways to ask whether words fit a text.

With only a few, a student learns each by heart, and leans to yes or to no under any other. With this many it must go by
the words that are asked about, and by whether the question is negated. Not all of them come out as good English.
"""

import random

FITS = (
    "Is {text} {no}{words}",
    "Was {text} {no}{words}",
    "Is {text} {no}about {words}",
    "Is {text} {no}a case of {words}",
    "Does {text} {no}have to do with {words}",
    "Does {text} {no}sound {words}",
    "Does {text} {no}suggest {words}",
    "Does {text} {no}involve {words}",
    "Could {text} {no}be called {words}",
    "Should {text} {no}be filed under {words}",
    "Would you {no}call {text} {words}",
    'Does "{words}" {no}describe {text}',
    "Is {words} {no}the point of {text}",
    "Is there {no}a hint of {words} in {text}",
    "Is {who} {no}{words}",
    "Is {who} {no}talking of {words}",
    "Does {who} {no}seem {words}",
    "Does {who} {no}{words} it",
    "Did {who} {no}find it {words}",
    "Did {who} {no}bring {words} up",
    "Has {who} {no}got {words} in mind",
    "Will {who} {no}think of {words}",
    "Would {who} {no}say {words}",
    "Would {who} {no}{words} something",
)
# These are negated with no "not".
DOES_NOT_FIT = (
    "Is {text} unrelated to {words}",
    "Is {text} something other than {words}",
    "Is {text} free of {words}",
    "Is there no {words} in {text}",
    "Does {text} lack {words}",
    "Does {text} have nothing to do with {words}",
    "Does {who} avoid {words}",
    "Does {who} never think of {words}",
)
TEXT = "this", "it", "the text", "the message", "this passage", "the statement", "what is said", "this one"
WHO = "the writer", "the author", "this person", "the speaker", "the sender", "the user", "someone", "this customer"
ENDINGS = " here", " at all", " in any way", ", on the whole", ", would you say", " in this case"
WHICH = "Which word goes with this?", "Which of these has to do with it?", "What is this closest to?"
WITHOUT_NOT, WITH_ENDING = 0.35, 0.5  # The shares of negated questions, and of all


def some_wording(rng: random.Random, is_negated: bool) -> str:
    """A yes-or-no question, with `{}` in the place of the words."""
    frame = rng.choice(DOES_NOT_FIT if is_negated and rng.random() < WITHOUT_NOT else FITS)
    asked = frame.format(text=rng.choice(TEXT), who=rng.choice(WHO), no="not " if is_negated else "", words="{}")
    return f"{asked}{rng.choice(ENDINGS) if rng.random() < WITH_ENDING else ''}?"
