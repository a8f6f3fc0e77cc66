"""A run's verdict, and the tables behind it. The terminal, the report and the model card all show these."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from evaluation.baselines import NO_RIVALS, ties_with_commonest
from evaluation.outcomes import ERROR, FORMAT_ONLY, both_ends, goal_of, source_in, word_for
from evaluation.render import BRACKETS, Block, Result, Table, in_words, points, rate_of, share, shown, table, unit_of
from problems.record import listing

TITLES = {"accuracy": "accuracy", "agreement": "agreement with the judge", "malformed_rate": "malformed"}
RIVALS = {"judge": "the judge", "teacher": "the judge, corrected", "commonest": "the commonest training answer"}
RIVALS["tfidf"] = "TF-IDF with logistic regression"
SHORT_NAMES = {"judge": "its judge", "commonest": "the commonest answer", "tfidf": "TF-IDF"}


def verdict(result: Result, standing: Result = NO_RIVALS) -> str:
    """One sentence on where the student ends, and then a line for each thing that qualifies it.

    `standing` is the student beside its rivals, over all tasks. The sentence holds no gain, as most of a gain may be
    only learning the format.
    """
    after, goal, tasks = result["after"], goal_of(result["after"]), by_task(result)
    if not (word := _word(result, standing)):
        return "No verdict: the held-out problems have no labels or verifier, and no judge answered them."
    if word != "worse" and (worse := [task for task, part, rivals in tasks if _word(part, rivals) == "worse"]):
        word = f"worse on {listing(worse)}"
    ends = f"the student ends at {share(after[goal], goal)} held-out {titles(after)[goal]}"
    ends += f" over {len(tasks)} tasks" * bool(tasks)
    rivals = _leading(standing) if standing["measure"] == goal else {}
    beside = " and ".join(_comparison(name, rival, after) for name, rival in rivals.items())
    headline = f"{word[0].upper()}{word[1:]}: {ends}{beside and ', '}{beside}."
    lines = [headline, *_on_unseen(result), *_shortfalls(result), _gain(result, goal), *_doubts(after)]
    return "\n".join([*lines, *caveats(result)])


def _on_unseen(result: Result) -> Iterator[str]:
    """An average with the questions that it was trained on would flatter it."""
    if (standing := (result.get("questions") or {}).get("unseen")) and standing["rivals"]:
        goal, student = standing["measure"], standing["student"]
        beside = [
            f"{_relation(rival)} {_named(name, rival, goal)} ({share(rival['score'], goal)})"
            for name, rival in standing["rivals"].items()
        ]
        where = f"On the {student['score_n']} rows whose questions training never asked"
        where += ", going by the judge's answers" * (result["questions"]["source"] == "agreement")
        yield f"{where}, it is at {share(student['score'], goal)}, {' and '.join(beside)}."


def _word(result: Result, standing: Result) -> str | None:
    """By true labels where there are any. Agreement with the judge is what was trained, so it proves less."""
    goal, difference = goal_of(result["after"]), result["difference"]
    if goal not in result["before"] or not (interval := difference[f"{goal}_interval"]):
        return None
    word = word_for(
        goal, interval, *(difference.get(f"beyond_{what}_interval", interval) for what in ("format", "blind"))
    )
    return FORMAT_ONLY if word == "improved" and ties_with_commonest(standing, result["after"][f"{goal}_n"]) else word


def by_task(result: Result) -> list[tuple[str, Result, Result]]:
    """Each task's name, its result, and its student beside its rivals."""
    standings = result.get("yardstick", {})
    return [(shown(task, 40), part, standings.get(task, NO_RIVALS)) for task, part in result["by_task"].items()]


def _leading(standing: Result) -> dict[str, Result]:
    """The judge, and the cheap rival on which the student has the least lead."""
    rivals = standing["rivals"]
    best = min(sorted(rivals.keys() & {"commonest", "tfidf"}), key=lambda name: rivals[name]["lead"], default=None)
    return {name: rival for name, rival in rivals.items() if name in ("judge", best)}


def _named(name: str, rival: Result, goal: str, names: dict[str, str] = SHORT_NAMES) -> str:
    if goal == ERROR:
        return names[name].replace("commonest", "median")
    return _or_chance(names[name], [rival]) if name == "commonest" else names[name]


def _or_chance(commonest: str, rivals: Sequence[Result]) -> str:
    """What to call that rival, which guesses where no common answer is on offer."""
    guessed, rows = (sum(rival.get(key, 0) for rival in rivals) for key in ("guessed", "score_n"))
    return commonest if not guessed else "chance" if guessed == rows else f"{commonest} or chance"


def _ahead(rivals: Result, goal: str) -> str:
    return ", ".join(_named(name, rival, goal) for name, rival in rivals.items() if _relation(rival) == "worse than")


def _relation(rival: Result) -> str:
    low, high = rival["lead_interval"]
    return "better than" if low > 0 else "worse than" if high < 0 else "within noise of"


def _comparison(name: str, rival: Result, student: Result) -> str:
    goal = goal_of(student)
    score = share(rival["score"], goal)
    if rival["score_n"] < student[f"{goal}_n"]:
        there = rival["score"] + (-rival["lead"] if goal == ERROR else rival["lead"])
        score += f" against {share(there, goal)} on the {rival['score_n']} that it answered"
    whom = f"its judge ({score})" if name == "judge" else f"the best cheap rival ({_named(name, rival, goal)}, {score})"
    return f"{_relation(rival)} {whom}"


def _shortfalls(result: Result) -> list[str]:
    """The tasks on which a rival is surely ahead, or a cheap one scores as high. An average would hide them."""
    found = defaultdict(list)
    for task, _, standing in by_task(result):
        for name, rival in _leading(standing).items():
            whom = _named(name, rival, standing["measure"])
            if _relation(rival) == "worse than":
                found[f"It is worse than {whom}"].append(task)
            elif name != "judge" and rival["lead"] <= 0:
                found[f"It scores no higher than {whom}, within noise,"].append(task)
    return [f"{said} on {listing(tasks, 4)}." for said, tasks in found.items()]


def _gain(result: Result, goal: str) -> str:
    before, difference = result["before"], result["difference"]
    start, changed = f"It began at {share(before[goal], goal)}", "this one run changed it by"
    lead = difference.get("beyond_blind_interval")
    has_format, is_blind = difference["beyond_format"] != difference[goal], lead and word_for(goal, lead) != "improved"
    # With no gain at all, there is none to put down to the format or to a blind answer.
    if word_for(goal, difference[f"{goal}_interval"]) != "improved" or not (has_format or is_blind):
        return f"{start}, and {changed} {in_words(difference, goal)}."
    start += f", with {before['malformed_rate']:.0%} of its replies malformed" * has_format
    cause = "The format and the best blind guess" if has_format else "The best blind guess"
    name = "beyond_blind" if is_blind else "beyond_format"
    blind = share(result["after"][goal] - difference[name], goal)
    return f"{start}. {cause} would give {blind}. Beyond that, {changed} {in_words(difference, goal, name)}."


def _doubts(after: Result) -> Iterator[str]:
    count, goal = after["n"], goal_of(after)
    if goal == "checks":
        yield "These marks are from the judge that trained it, so whether the replies are truly better is unknown."
    elif not after["accuracy_n"]:
        yield "There are no labels, so whether the answers are right is unknown."
    elif after["accuracy_n"] < count:
        yield f"Only {after['accuracy_n']} of the {count} held-out problems can be marked right or wrong."
    if goal != "checks" and source_in(after) == "agreement" and after["agreement_n"] < count:
        yield f"The judge answered only {after['agreement_n']} of the {count} held-out problems."


def caveats(result: Result) -> Iterator[str]:
    for name, title in titles(result["after"]).items():
        old, new = (result[side]["unscored"].get(name, 0) for side in ("before", "after"))
        if old or new:
            yield f"For {title}, {old} replies before training and {new} after could not be scored."
        if _broken_more(result, name):
            yield f"The share that {title} rose by {100 * result['difference'][name]:.1f} points."
        elif tasks := [task for task, part, _ in by_task(result) if _broken_more(part, name)]:
            yield f"The share that {title} rose on {listing(tasks, 4)}."


def _broken_more(result: Result, name: str) -> bool:
    interval = result["difference"].get(f"{name}_interval")
    return bool(name.startswith("violates/") and interval and interval[0] > 0)


def titles(summary: Result) -> dict[str, str]:
    """Of the measures that a summary has."""
    measured = [key for key in summary if f"{key}_interval" in summary]
    checks = {"checks": "approval by every check"} if "checks" in measured else {}
    checks |= {key: key.replace("checks/", "approval by ") for key in measured if key.startswith("checks/")}
    violations = {key: key.replace("/", " ") for key in measured if key.startswith("violates/")}
    usual = {"f1": "token F1", **TITLES, "accuracy": "exact match"} if "f1" in measured else TITLES
    return ({ERROR: "mean absolute error"} if ERROR in measured else {}) | usual | checks | violations


def standing_table(result: Result) -> Table:
    """A row for each task, or with one task, a row for each rival."""
    if "free_text" in result:
        return stages_table(result)
    if not result["by_task"]:
        return rivals_table(result.get("yardstick", {}).get("", NO_RIVALS))
    rows = []
    for task, part, standing in by_task(result):
        after, goal, rivals = part["after"], goal_of(part["after"]), _leading(standing)
        scores = {name if name == "judge" else "cheap": share(rival["score"], goal) for name, rival in rivals.items()}
        word = _word(part, standing) or "no verdict"
        # The table has no room to explain: what a blind answer could have brought is no proven gain.
        word = word.replace(FORMAT_ONLY, "within noise") + ", by mean error" * (goal == ERROR)
        word += ", by agreement" * (source_in(after) == "agreement" and bool(rivals))
        ahead = _ahead(rivals, standing["measure"])
        figures = str(after[f"{goal}_n"]), share(after[goal], goal), scores.get("judge", ""), scores.get("cheap", "")
        rows.append([task, *figures, *(("", "") if "No verdict" in result.get("verdict", "") else (word, ahead))])
    return table(["task", "n", "student", "judge", "cheap rival", "verdict", "worse than"], rows)


def questions_table(result: Result) -> Table:
    """Seen and unseen questions apart, and then each unseen one."""
    if not (found := result.get("questions")):
        return []
    parts = [("asked in training", found["seen"]), ("never asked", found["unseen"])]
    parts += [(f"- {shown(both_ends(asked, 48))}", standing) for asked, standing in found["by_question"].items()]
    rows = []
    for title, standing in parts:
        goal, rivals = standing["measure"], standing["rivals"]
        scores = [share(rivals[name]["score"], goal) if name in rivals else "" for name in ("judge", "commonest")]
        if count := standing["student"]["score_n"]:
            title += ", by mean error" * (goal == ERROR)
            rows.append([title, str(count), rate_of(standing["student"], "score", goal), *scores, _ahead(rivals, goal)])
    first = "questions" + ", by agreement with the judge" * (found["source"] == "agreement")
    blind = _or_chance("commonest answer", [found[side]["rivals"].get("commonest", {}) for side in ("seen", "unseen")])
    return table([first, "n", "student", "judge", blind, "worse than"], rows)


def stages_table(result: Result) -> Table:
    """Each measure, with length and failures, for each model of a run on free text."""
    text = result["free_text"]
    models = {"untrained": text["untrained"]} | ({"warm-up": result["before"]} if text["warm_up"] else {})
    models["end"] = result["after"]
    named = titles(result["after"]) | {"malformed_rate": "cut off, empty or malformed"}
    measured = [(name, title) for name, title in named.items() if result["after"][name] is not None]
    rows = [[title, *(share(summary.get(name)) for summary in models.values())] for name, title in measured]
    rows.append(["tokens in a reply", *(f"{summary['reply_tokens']:.1f}" for summary in models.values())])
    return table([f"{result['after']['n']} held-out rows", *models], rows)


def rivals_table(standing: Result) -> Table:
    if not standing["rivals"]:
        return []
    goal = standing["measure"]
    rows = [["the student", rate_of(standing["student"], "score", goal), ""]]
    for name, rival in standing["rivals"].items():
        where = f", on the {rival['score_n']} that it answered" if rival.get("unanswered") else ""
        lead = points(rival["lead"], rival["lead_interval"], goal)
        rows.append([_named(name, rival, goal, RIVALS) + where, rate_of(rival, "score", goal), lead])
    return table(["", TITLES.get(goal, "mean absolute error"), f"the student's lead, in {unit_of(goal)}"], rows)


def correlation(summary: Result) -> str:
    return "none" if summary.get("spearman") is None else f"{summary['spearman']:.2f}"


def before_and_after(result: Result) -> list[Block]:
    """Each measure, and after several stages, each stage."""

    def row(title: str, part: Result, name: str) -> list[str]:
        difference, interval = part["difference"][name], part["difference"][f"{name}_interval"]
        rates = rate_of(part["before"], name), rate_of(part["after"], name)
        title = shown(title) + (f" of {part['after'][f'{ERROR}_n']} ratings, in levels" if name == ERROR else "")
        return [title, *rates, points(difference, interval, name)] if interval else []

    rows = [row(title, result, name) for name, title in titles(result["after"]).items()]
    if "spearman" in result["after"]:
        rows.append(["Spearman's correlation", *(correlation(result[side]) for side in ("before", "after")), ""])
    if len(stages := result.get("stages", ())) > 1 and "free_text" not in result:
        for number, stage in enumerate(stages, 1):
            goal = goal_of(stage["after"])
            rows.append(row(f"{titles(stage['after'])[goal]} in stage {number}, {stage['objective']}", stage, goal))
    notes = f"{BRACKETS} Before is the model after any warm-up."
    old, new = (result[side]["reply_tokens"] for side in ("before", "after"))
    if new is not None and (interval := result["difference"]["reply_tokens_interval"]):
        notes += f"\nReply length, which no verdict goes by, went from {old:.1f} tokens to {new:.1f}"
        notes += f", a change of {points(new - old, interval, 'reply_tokens')}."
    header = [f"{result['after']['n']} held-out problems", "before", "after", "change, in points"]
    return [table(header, filter(None, rows)), notes]
