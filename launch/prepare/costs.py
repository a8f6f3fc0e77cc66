"""What a run will need and roughly cost, worked out before anything is spent."""

import json
import math
import os
import random
from dataclasses import replace
from statistics import fmean
from urllib.parse import urlsplit

import numpy as np

from grpo.config import Config
from grpo.errors import SetupError
from judge.letters import LETTERS, lettered_prompt, rotations
from judge.remote.chat import ballot
from judge.remote.systemone import write_question
from judge.remote.transport import KEY_VARIABLES, key_variables
from judge.settings import OPENROUTER, JudgeSettings, ServiceSettings
from judge.specs import briefing, default_url
from launch.prepare.data import HELD_OUT_SHARE, Data, TaskData
from launch.prepare.plan import JUDGE, warm_up_source
from launch.settings.schema import Settings
from problems.label import Teacher
from problems.plain import reference_in, typed
from problems.prepare.generate import BATCH
from problems.prepare.split import state_key
from problems.prompt import student_prompt
from problems.record import Problem, by_question
from problems.rewards.settings import RewardSettings, rubric_in

# Rules of thumb, in tokens. A request's wording, a generated problem, and in a review, one question and its answer.
WORDING, PROBLEM, QUESTION, ANSWER = 60, 160, 60, 8
ORDER = 450  # The generator's prompt
CHARACTERS_A_TOKEN, TEMPLATE = 4, 4  # The second is the tokens that a chat template adds
TRIAL_GROUPS = 64  # What a judge's trial usually comes to, in groups of two replies
CORRECTION_SAMPLE = 400  # Training problems of a question, by which a judge's bias is measured
LEAST = {"stated shares": 20, "labelled rows": 20, "similar texts": 100}  # And the fewest that each way needs


def addresses_of(*judges: JudgeSettings | None) -> list[str]:
    """Of those that are hosted."""
    return [judge.url or default for judge in judges if judge and (default := default_url(judge.spec))]


def addresses(settings: Settings) -> list[str]:
    generator = [settings.generate.url or OPENROUTER] if settings.generate else []
    return generator + addresses_of(settings.judge, settings.second_judge(None))


def keys(settings: Settings) -> list[str]:
    """The variables that the run reads. A server of the user's own needs one only if one is set."""
    return [name for name in key_variables(addresses(settings)) if name in KEY_VARIABLES.values() or is_set(name)]


def is_set(variable: str) -> bool:
    return bool(os.environ.get(variable, "").strip())


def require(variables: list[str]) -> None:
    if missing := [name for name in variables if not is_set(name)]:
        raise SetupError(f"set the environment variable {' and '.join(missing)} first. Nothing was spent.")


def forecast(settings: Settings, data: Data) -> list[str]:
    listed = ", ".join(f"{name} ({'set' if is_set(name) else 'NOT SET'})" for name in keys(settings))
    lines = [f"Keys: {listed or 'none needed'}"]
    if order := settings.generate:
        requests = math.ceil(order.count / BATCH)
        lines.append(_line(f"Generator, {order.model}", order, requests, requests * ORDER, order.count * PROBLEM))
    if (judge := settings.judge) and default_url(judge.spec):
        count, load = order.count if order else 0, np.zeros(3)
        for name, task in settings.all_tasks.items():
            config = replace(settings.train, **task.train)
            load += _judge_load(judge, config, task.reward, data.tasks[name], count, bool(settings.exact))
        if settings.free_text:
            load += _free_text_load(settings, judge, data.tasks[""])
        lines.append(_line(f"Judge, {judge.spec}", judge, *load))
    return lines


def _judge_load(
    judge: JudgeSettings, config: Config, reward: RewardSettings, task: TaskData, count: int, exact_first: bool
) -> tuple[int, float, float]:
    """Requests, tokens in and tokens out, with an empty cache and no two replies alike. `count` is [generate]'s."""
    is_typed = not task.train or task.typed
    train, held_out, size = count * (1 - HELD_OUT_SHARE), count * HELD_OUT_SHARE, float(PROBLEM)
    some = task.train[:: 1 + len(task.train) // 200]
    if some:
        train, held_out = len(task.train), len(task.held_out) + len(task.development)
        texts = (student_prompt(item)[0]["content"] if isinstance(item, Problem) else item.state for item in some)
        size = fmean(map(len, texts)) / CHARACTERS_A_TOKEN
    guidance = len(briefing(judge.guidelines, judge.examples)) / CHARACTERS_A_TOKEN
    size += guidance
    groups = config.max_steps * config.prompts_per_step / config.updates_per_round
    groups = (groups if groups > 0 else train * config.num_train_epochs) * (1 + config.max_redraws)
    chat = judge.spec.startswith("chat:")
    orders = (judge.orders or 2) if chat else 1

    requests = tokens_in = tokens_out = 0.0
    if is_typed and reward.imitates_judge:
        each = np.array([orders, orders * (WORDING + size), orders * ANSWER])
        if some:
            each = np.mean([_asking(judge, problem) for problem in typed(some)], axis=0)
            each[1] += each[0] * guidance
        drawn = 1.0 if exact_first else min(1, _rows_drawn(task, groups) / train)
        asked = _asked_about(task, reward, config, drawn) if some else train
        requests, tokens_in, tokens_out = (len(task.held_out) if some else held_out) * each + asked * each

    replies = config.num_generations if reward.fields or not is_typed else min(config.num_generations, 4)
    reply, checks = config.max_completion_length, bool(reward.reason) + len(reward.asked)
    rubrics = [len(rubric_in(reference_in(row, reward.rubric))) for row in some if reward.rubric]
    # Each reply has a request for its checks and one for its rubric. Plain rows' held-out replies have them too.
    for questions in filter(None, [checks, fmean(rubrics or [0])]):
        checked = groups * replies + (0 if is_typed else 2 * held_out)
        asked = checked * (questions if chat and judge.mode != "schema" else 1)
        requests, tokens_out = requests + asked, tokens_out + checked * questions * ANSWER
        tokens_in += asked * (WORDING + size + reply) + checked * questions * QUESTION
    if reward.comparison:  # In two orders
        requests, tokens_out = requests + 2 * groups, tokens_out + 2 * groups * ANSWER
        tokens_in += 2 * groups * (WORDING + size + QUESTION + replies * reply)
    return round(requests), tokens_in, tokens_out


def _free_text_load(settings: Settings, judge: JudgeSettings, task: TaskData) -> tuple[float, float, float]:
    """Beyond training: the trial, the pairs of held-out replies, and any replies that the judge writes."""
    source = warm_up_source(settings, task)
    groups = TRIAL_GROUPS + len(task.held_out) * (3 if source else 1)
    pairs = replace(settings.train, max_steps=groups, prompts_per_step=1, num_generations=2, num_iterations=1)
    requests, tokens_in, tokens_out = _judge_load(judge, pairs, settings.reward, replace(task, held_out=[]), 0, False)
    written = len(task.train) if source == JUDGE else 0
    size = fmean(len(item.state) for item in task.train) / CHARACTERS_A_TOKEN
    return requests + written, tokens_in + written * size, tokens_out + written * settings.train.max_completion_length


def _rows_drawn(task: TaskData, groups: float) -> float:
    """Crossed problems come in order, several to a text, and a text comes again in each round."""
    texts = {state_key(problem) for problem in task.crossed[: int(groups)]}
    return sum(state_key(row) in texts for row in task.train) if texts else groups


def _asked_about(task: TaskData, reward: RewardSettings, config: Config, drawn: float) -> float:
    """How many training and development problems go to the judge, if that share of the former is `drawn`."""
    teacher = Teacher(uses_labels=reward.teacher != "judge")
    count = float(sum(not teacher.knows(problem) for problem in typed(task.development)))
    for problems in by_question(typed(task.train)).values():
        count += drawn * sum(not teacher.knows(problem) for problem in problems)
        if reward.corrects_bias(config.objective):
            way, sample = evidence_of_bias(problems, reward, teacher)
            count += len(sample) * (1 if way == "labelled rows" else 1 - drawn)
    return count


def evidence_of_bias(
    problems: list[Problem], reward: RewardSettings, teacher: Teacher, always_guesses: bool = False
) -> tuple[str, list[Problem]]:
    """The way to correct a judge on one question, and which of its problems to ask about: none if there is no way."""
    labelled = [problem for problem in problems if teacher.knows(problem)]
    unlabelled = [problem for problem in problems if not teacher.knows(problem)]
    if reward.shares_of(problems[0].question):
        way, evidence = "stated shares", unlabelled
    elif len(labelled) >= LEAST["labelled rows"]:
        way, evidence = "labelled rows", labelled
    else:
        way, evidence = "similar texts", unlabelled if reward.guesses_bias or always_guesses else []
    size = min(len(evidence), CORRECTION_SAMPLE) if unlabelled and len(evidence) >= LEAST[way] else 0
    return way, random.Random(0).sample(evidence, size)  # Not the run's seed: runs to be compared have one teacher.


def _asking(judge: JudgeSettings, problem: Problem) -> tuple[float, float, float]:
    """Requests, tokens in and tokens out for one problem, from the very text that would be sent."""
    state, question = problem.state, problem.question
    if not judge.spec.startswith("chat:"):
        return 1, len(json.dumps([state, write_question(question)], ensure_ascii=False)) / CHARACTERS_A_TOKEN, ANSWER
    orders = rotations(state, question, judge.orders or 2, letters=None)
    if judge.mode != "schema" and len(orders[0]) <= len(LETTERS):
        sent, written = lettered_prompt(state, question, orders[0]), 2.0
    else:
        sent = ballot(state, {"q": question}, {"q": orders[0]})
        written = ANSWER + fmean(map(len, orders[0])) / CHARACTERS_A_TOKEN
        if urlsplit(judge.url or "").hostname == "api.openai.com":  # It bills the schema too.
            sent += json.dumps(orders[0])
    return len(orders), len(orders) * (len(sent) / CHARACTERS_A_TOKEN + TEMPLATE), len(orders) * written


def _line(who: str, service: ServiceSettings, requests: float, tokens_in: float, tokens_out: float) -> str:
    cost, dollars = "set input_price and output_price for a cost", 0.0
    if service.input_price is not None and service.output_price is not None:
        dollars = (tokens_in * service.input_price + tokens_out * service.output_price) / 1e6
        cost = f"${dollars:.2f}"
    cap = f"capped at ${service.max_cost:.2f}" if service.max_cost else "with no cap"
    cap += ", which will probably stop the run early" if dollars > (service.max_cost or math.inf) else ""
    tokens = f"{tokens_in:,.0f} tokens in and {tokens_out:,.0f} out"
    return f"{who}: roughly {requests:,.0f} requests, {tokens}, {cost}, {cap}"
