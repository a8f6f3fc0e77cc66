"""The verdict on a run on free text, which names the untrained model, the warm-up and the end."""

from collections.abc import Iterator

from evaluation.outcomes import PREFERRED, goal_of, word_for
from evaluation.render import Result, in_words, rate_of, share
from evaluation.render.verdict import caveats, titles

MODELS = {"untrained": "the untrained model's", "warm_up": "the warm-up's"}
SETTLED = {"same": "were the same", "rule": "went by a rule", "judge": "went by the judge", "failed": "got no answer"}
BY_RULE = "better at keeping the rules"
ADDED = {
    "improved": "GRPO added to {}",
    "within noise": "GRPO added nothing clear to {}",
    "worse": "GRPO did harm after {}, whose model is in warm-up/model",
    PREFERRED: "The judge prefers the end to {}",
    BY_RULE: "The end keeps the rules better than {}",
}


def verdict(result: Result) -> str:
    """By the truth if there is one. A judge's preference is never called an improvement, as it may be flattered."""
    goal = goal_of(result["after"])
    lines = _by_truth(result, goal) if result["after"][f"{goal}_n"] and goal != "checks" else _by_preference(result)
    return "\n".join([*lines, *caveats(result)])


def _by_truth(result: Result, goal: str) -> Iterator[str]:
    text, after = result["free_text"], result["after"]

    def word(difference: Result) -> str:
        return word_for(goal, difference[f"{goal}_interval"])

    overall, by_grpo = word(text["difference"]), word(result["difference"])
    if overall == "improved" and by_grpo != "improved" and word(text["warm_up_difference"]) == "improved":
        overall += ", by the warm-up"
    rivals = [f"{share(text['untrained'][goal])} untrained"]
    rivals += [f"{share(result['before'][goal])} after the warm-up"] if text["warm_up"] else []
    rivals += [f"{share(text['judge_f1'])} for its judge's own replies"] if text["judge_f1"] is not None else []
    ends = f"the student ends at {share(after[goal])} held-out {titles(after)[goal]}"
    yield f"{overall.capitalize()}: {ends}, against {', '.join(rivals)}."
    if text["warm_up"]:
        yield f"{_added(text, by_grpo)}: this one run changed it by {in_words(result['difference'], goal)}."
    else:
        yield f"This one run changed it by {in_words(result['difference'], goal)}."
    if after[f"{goal}_n"] < after["n"]:
        yield f"Only {after[f'{goal}_n']} of the {after['n']} held-out rows can be marked."
    yield from _second_opinion(text)


def _added(text: Result, word: str) -> str:
    """What GRPO did, beyond the cheap rival."""
    return ADDED[word].format(f"the warm-up on {text['warm_up']}")


def _by_preference(result: Result) -> Iterator[str]:
    text = result["free_text"]
    found, second = text["preferences"]["untrained"], text["second_preferences"].get("untrained")
    word, has_second = _word(found), bool(second and second["judged_n"])
    if word == PREFERRED and has_second and not _is_preferred(second):
        word += ", but not by the second judge"
    yield f"{word.capitalize()}: the student's reply {_wins(found, MODELS['untrained'])}."
    yield _settled(found)
    if text["warm_up"]:
        found = text["preferences"]["warm_up"]
        yield f"{_added(text, _word(found))}: the student's reply {_wins(found, MODELS['warm_up'])}."
    yield from _second_opinion(text)
    doubt = "There are no labels, so whether the replies are truly better is unknown"
    yield f"{doubt}." if has_second else f"{doubt}: the student was trained to please this judge."


def _word(found: Result) -> str:
    low, high = found["wins_interval"]
    if low <= 0.5:
        return "worse" if high < 0.5 else "within noise"
    return PREFERRED if _is_preferred(found) else BY_RULE


def _is_preferred(found: Result) -> bool:
    return bool(found["judged_n"] and found["judged_interval"][0] > 0.5)


def _wins(found: Result, rival: str) -> str:
    return f"beats {rival} in {rate_of(found, 'wins')} of {found['wins_n']} held-out pairs"


def _settled(found: Result) -> str:
    counts = ", ".join(f"{found['settled_by'][by]} {how}" for by, how in SETTLED.items() if by in found["settled_by"])
    said = f"Of the pairs, {counts}. A tie counts as a half."
    return f"{said} Rules aside, the judge {_prefers(found)}." if "rule" in found["settled_by"] else said


def _prefers(found: Result) -> str:
    if not found["judged_n"]:
        return "read no pair"
    return f"prefers the newer reply in {rate_of(found, 'judged')} of the {found['judged_n']} pairs that it read"


def _second_opinion(text: Result) -> Iterator[str]:
    for rival, found in text["second_preferences"].items():
        yield f"Against {MODELS[rival]} replies, the second judge, which took no part in training, {_prefers(found)}."


def preference_summary(found: Result) -> str:
    """For `grpo compare`."""
    return f"{_word(found).capitalize()}: the new reply {_wins(found, 'the old')}.\n{_settled(found)}"
