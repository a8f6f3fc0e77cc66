"""What a run on free text does ahead of GRPO, and after it: the judge's trial, the warm-up's rows, and the pairs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from evaluation.compare import change
from evaluation.outcomes import Outcome
from evaluation.result import outcomes_of
from evaluation.text import Pair, preference, preferences, token_f1
from evaluation.trust.trial import Tried, trial, trial_summary
from grpo.errors import SetupError
from grpo.model.policy import Policy
from grpo.records import Group, Sample, samples_of
from grpo.rewards import Rewards
from grpo.sampling.episodes import make_decoder
from judge.cache import CachedJudge
from judge.types import Judge
from launch.pipeline.resources import Resources, wait
from launch.pipeline.tasks import RunTask
from launch.prepare.plan import ANSWERS, JUDGE
from launch.prepare.stored import read_stored
from problems.label import ask_each
from problems.plain import Item, PlainRow, plain, right_replies
from problems.rewards.review import reply_text, request_text
from problems.rewards.text import TextRewards

ROUNDS, GROUPS_A_ROUND, SAMPLED, SHOWN = 3, 16, 8, 4  # Of the trial. The last two count a group's replies.
AT_CHANCE = """the judge is no better than chance, so training on its word would teach nothing. {}
Try a shorter and plainer question, a --reference, or a stronger judge. A small one does best with --compare alone.
If the judge is right and the model's replies are all equally good or bad so far, set free_text.trial = false."""


def try_judge(run: Resources, judge: Judge) -> dict[str, Any]:
    """Raises SetupError if it is no better than chance. It samples more groups only while that is in doubt."""
    (task,), processes = run.tasks, run.processes
    processes.say("Trying the judge on the model's own replies.")
    policy, rewards, groups = run.load_policy(), TextRewards(judge, task.reward), dict[str, Tried]()
    has_label = any(item.label for item in task.data.train)

    def tried(is_last: bool) -> dict[str, Any]:
        return wait(trial(rewards, list(groups.values()), has_label, is_last))

    for number in range(ROUNDS):
        for group in _sampled(task, policy, range(number * GROUPS_A_ROUND, (number + 1) * GROUPS_A_ROUND)):
            groups.setdefault(repr((group.row["prompt"], sorted(group.replies))), group)
        found = processes.on_main(partial(tried, is_last=number == ROUNDS - 1))
        if found["status"] == "passed":
            break
    if found["status"] == "failed":
        raise SetupError(AT_CHANCE.format(trial_summary(found)))
    processes.say(trial_summary(found))
    return found


def _sampled(task: RunTask, policy: Policy, positions: range) -> list[Tried]:
    """The rules are not applied, as an untrained model seldom keeps them. A reference joins its row's replies."""
    items = sorted(plain(task.data.train), key=lambda row: (not row.label, row.id))  # By a hash, so shuffled
    decoder = make_decoder(task.decoder.text, replace(task.decoder.options, num_generations=SAMPLED), task.data.tools)

    def work(share: Sequence[int]) -> list[Tried]:
        chosen = [items[position % len(items)] for position in share]
        rows = list(map(task.row, chosen))
        groups = [Group(0, row["prompt"], [], position=at, row=row) for at, row in zip(share, rows, strict=True)]
        tried = []
        for item, row, group in zip(chosen, rows, decoder.fill(policy, groups), strict=True):
            replies = [task.as_judged(group.prompt, sample) for sample in group.samples]
            reference = row["judge_reference"]
            if reference is not None and not task.data.tools:
                replies.insert(1, reply_text(right_replies(reference)[0]))
            truth = item.truth if item.label else reference
            tried.append(Tried(row, list(dict.fromkeys(filter(None, replies)))[:SHOWN], truth))
        return tried

    decoder.backend.sync(policy)
    return [group for group in policy.processes.map(work, positions) if len(group.replies) > 1]


def demonstrations(run: Resources, source: str) -> list[Item]:
    """The training rows, each with a "completion" to imitate. One that would break a rule is left out."""
    (task,), rows = run.tasks, plain(run.data.pooled("train"))
    if source == ANSWERS:
        return task.data.answers
    if source == JUDGE and run.judge:
        # Once the warm-up has begun, a reply that failed to come must stay away, or it would be another run.
        texts = _written(run, run.judge, rows, "training", live=not run.folder.warm_up_stage.has_begun)
    else:
        texts = [right_replies(task.row(row)["judge_reference"])[0] for row in rows]

    def group(row: PlainRow, text: str) -> Group:
        is_long = len(run.text.encode_reply(text)) >= task.config.max_completion_length
        return Group(0, row.prompt, [Sample([], [], [], text, is_long)], row=task.row(row))

    scored = samples_of(Rewards([], task.rules).score(list(map(group, rows, texts))))
    kept = [(row, sample.text) for row, sample in zip(rows, scored, strict=True) if sample.passes]
    if len(kept) < len(rows):
        left_out = f"{len(rows) - len(kept)} of {source} are missing, are too long or break a rule"
        run.processes.say(f"{left_out}, which leaves {len(kept)} for the warm-up.")
    return [replace(row, columns={"completion": text}) for row, text in kept]


def _written(run: Resources, judge: CachedJudge, items: Sequence[Item], what: str, live: bool = True) -> list[str]:
    """The judge's own reply to each, or nothing. It is shown the prompt alone."""
    limit = 2 * run.config.max_completion_length  # Its tokens are not the student's.

    async def write(share: Sequence[Item]) -> list[str]:
        prompts = [request_text(run.tasks[0].row(item)["prompt"]) for item in share]
        replies = ask_each(partial(judge.write, max_tokens=limit, live=live), prompts, not run.processes.is_main)
        return [reply if isinstance(reply, str) else "" async for reply in replies]

    run.processes.say(f"Asking the judge for its own replies to {len(items)} {what} rows.")
    return run.processes.map(lambda share: wait(write(share)), items)


def standing(
    run: Resources, before: Sequence[Outcome], after: Sequence[Outcome], warnings: list[str]
) -> dict[str, Any]:
    """The student beside the untrained model, its warm-up and its judge. `leads` is over `before`, row by row."""
    (task,), folder, source = run.tasks, run.folder, run.data.warm_up
    untrained = outcomes_of(read_stored(folder.warm_up_stage, "eval-before")) if source else before
    rivals = {"untrained": untrained} | ({"warm_up": before} if source else {})
    whole = change(untrained, after)
    found = {"warm_up": source, "untrained": whole["before"], "difference": whole["difference"], "judge_f1": None}
    found["warm_up_difference"] = change(untrained, before)["difference"]
    found["trial"] = folder.read("trial") if folder.has("trial") else None

    def paired(judge: Judge, whose: str) -> dict[str, list[Pair]]:
        run.processes.say(f"Asking {whose} which held-out replies it prefers.")
        ask = partial(preferences, TextRewards(judge, task.reward), news=after)
        return run.processes.on_main(lambda: {name: wait(ask(old)) for name, old in rivals.items()})

    first, second = paired(run.judge, "the judge") if run.judge else {}, {}
    if judge := run.open_second_judge():
        try:
            second = paired(judge, "the second judge")
        except SetupError as error:  # It is no reason to lose the verdict.
            warnings.append(f"the second judge gave no opinion: {error}. Run this again to ask it.")
    for key, by_rival in (("preferences", first), ("second_preferences", second)):
        found[key] = {name: preference(pairs) for name, pairs in by_rival.items()}
    if source == JUDGE and run.judge and (labelled := [row for row in plain(task.data.held_out) if row.label]):
        replies = _written(run, run.judge, labelled, "held-out")
        found["judge_f1"] = fmean(map(token_f1, replies, (row.truth for row in labelled)))
    return found | {"leads": [pair.judged for pair in first["warm_up" if source else "untrained"]]}
