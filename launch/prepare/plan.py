"""The student, batch, steps, rate and length of reply that suit a table, for whichever of them the user has not set."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from grpo.config import Config, obstacle_to_steps_ahead
from judge.specs import can_write, default_url
from judge.types import as_text
from launch.prepare.data import TaskData
from launch.settings.schema import Settings
from problems.plain import reference_in, typed
from problems.prepare.cross import ENOUGH
from problems.prompt import written_replies
from problems.record import answers_to, by_question

SMALL, LARGE = "SmolLM2-135M", "SmolLM2-360M"  # In the same time, the second gets more new questions right.
STUDENT_OF_MANY = f"HuggingFaceTB/{LARGE}-Instruct"
ROOM_FOR_LARGE = 14e9  # Bytes of memory. A machine that is sold with 16 GB reports a little less.


class Size(NamedTuple):
    most_rows: float  # The most training rows that it suits
    batch: int
    rate: float
    epochs: int


class Rules(NamedTuple):
    sizes: list[Size]
    tuned_for: list[str]
    most_epochs: int
    most_rows: int  # What two cores can read in under an hour
    most_rows_in_bf16: int

    def affordable(self, bf16: bool) -> int:
        return self.most_rows_in_bf16 if bf16 else self.most_rows


PLAIN = Rules([Size(1000, 4, 1e-4, 1), Size(4000, 8, 2e-4, 1), Size(math.inf, 16, 3e-4, 2)], [SMALL], 3, 10_000, 12_800)
# Crossed problems share their texts, so a step needs more of them. Crossing's own rounds stand in for epochs.
CROSSED = Rules([Size(12_000, 16, 2e-4, 1), Size(math.inf, 32, 2e-4, 1)], [SMALL, LARGE], 1, 8000, 12_800)
CROSSED_FOR_SMALL = CROSSED._replace(most_rows=25_000, most_rows_in_bf16=ENOUGH)
# They are shuffled already, by their texts. A trained head would favour the words of the options that it knows.
# Under the usual budget of tokens, the larger student would need more room than it is sure of.
WHEN_CROSSED = {"shuffle_dataset": False, "freeze_embeddings": True, "token_budget": 2048}
ROWS_AN_OPTION, MIN_STEPS = 150, 60  # A run has more epochs if it would see fewer.
SAMPLED_RATE = 2e-5  # Sampled groups collapse at the rates above.
STEPS_AHEAD = 4
FEWEST_ROWS_FOR_BF16 = 3000


def _rules(settings: Settings, task: TaskData) -> Rules:
    if not task.crosses:
        return PLAIN
    return CROSSED_FOR_SMALL if SMALL in settings.train.model else CROSSED


def most_seen(settings: Settings, task: TaskData) -> int:
    """How many problems the run would go through, if there were any number of them."""
    steps, batch, _ = _extent(settings, task, _rules(settings, task).affordable(settings.train.cpu_bf16))
    return steps * batch


def _extent(settings: Settings, task: TaskData, problems: int, options: int = 0) -> tuple[int, int, float]:
    """The steps, batch and rate for so many problems, whose questions have so many options in all."""
    given, config, rules = settings.given, settings.train, _rules(settings, task)
    affordable = rules.affordable(config.cpu_bf16)
    size = next(size for size in rules.sizes if min(problems, affordable) <= size.most_rows)
    batch = config.prompts_per_step if "prompts_per_step" in given else size.batch
    wanted = max(size.epochs * problems, ROWS_AN_OPTION * options)
    steps = max(MIN_STEPS, min(wanted, rules.most_epochs * problems, affordable) // batch)
    if given & {"max_steps", "num_train_epochs"}:
        steps = config.max_steps if config.max_steps > 0 else math.ceil(config.num_train_epochs * problems / batch)
    return steps, batch, size.rate if config.objective in ("exact", "sft") else SAMPLED_RATE


def planned(
    settings: Settings, task: TaskData, tokens_in: Callable[[str], int], length: int | None = None
) -> tuple[Settings, str]:
    """With values that suit these training problems for what the user has not set, and those in words.

    A run that has begun keeps the `length` of reply under which it was first scored.
    """
    problems, rules = task.crossed or typed(task.train), _rules(settings, task)
    if task.crosses:
        settings = settings.unless_given(**WHEN_CROSSED)
    options = sum(len(alike[0].question.options()) for alike in by_question(problems).values())
    steps, batch, rate = _extent(settings, task, len(problems), options)

    # A held-out question may have longer answers than any that is taught.
    firsts, fields = [alike[0] for alike in by_question(typed(task.items)).values()], settings.reward.fields
    replies = {reply for first in firsts for reply in written_replies(first, answers_to(first.question), 0, fields)}
    longest = max(map(tokens_in, replies))
    length = length or longest + (48 if fields else 2)  # The stop token, and room for a reason

    plan = {"prompts_per_step": batch, "max_steps": steps, "learning_rate": rate}
    settings = settings.unless_given(**plan, warmup_steps=min(steps // 12, 30), max_completion_length=length)
    config = settings.train
    words = f"{config.max_steps} steps of {batch} rows ({config.max_steps * batch / len(problems):.1f} epochs)"
    words += _pace(config)
    if config.max_completion_length <= longest:
        words += f" That cuts some off: raise train.max_completion_length above {longest}."
    return settings, f"The plan: {words}{_caution(settings, rules.tuned_for)}"


def with_student(
    settings: Settings, task: TaskData, begun_with: str | None, memory: float
) -> tuple[Settings, list[str]]:
    """Crossed problems get the larger student if none is named and it fits. Also returns that in words."""
    usual = settings.train.model
    if not task.crosses or "model" in settings.given or begun_with == usual:
        return settings, []
    if memory < ROOM_FOR_LARGE and begun_with != STUDENT_OF_MANY:
        lack = f"{LARGE} would get more new questions right, but needs a machine with {ROOM_FOR_LARGE / 1e9:.0f} GB"
        return settings, [f"The student is {usual}. {lack}."]
    settings = settings.unless_given(model=STUDENT_OF_MANY)
    return settings, [f"As the file asks many questions, the student is {STUDENT_OF_MANY}."]


def suits_bf16(settings: Settings, task: TaskData) -> bool:
    """Rounding hides the first updates of weights that were stored in bf16, and a short run does not make that up.

    Free text gains by its judge, which follows the student's precision, and its rates were chosen in bf16.
    """
    return bool(settings.free_text) or len(task.train) >= FEWEST_ROWS_FOR_BF16


def steps_ahead(settings: Settings) -> int:
    """For a run that would otherwise wait for a service. Exact groups cannot go stale, so it is free."""
    config, judge = settings.train, settings.judge
    waits = config.objective == "exact" and judge and default_url(judge.spec)  # Only a judge over HTTP has one.
    return STEPS_AHEAD if waits and not obstacle_to_steps_ahead(config) else 0


def loss_type(settings: Settings) -> str:
    """The clip would drop the gradient of every stale token that has moved, where CISPO only caps its weight."""
    is_stale = settings.train.steps_ahead and "grpo" in map(settings.objective_of, settings.all_tasks.values())
    has_own_clip = settings.given & {"epsilon", "epsilon_high", "importance_sampling_level"}
    return "cispo" if is_stale and not has_own_clip else settings.train.loss_type


def _pace(config: Config) -> str:
    replies = f"with replies of up to {config.max_completion_length} tokens"
    return f"{', in bf16' * config.cpu_bf16}, at a rate of {config.learning_rate:g}, {replies}."


def _caution(settings: Settings, tuned_for: list[str]) -> str:
    if "learning_rate" in settings.given or any(name in settings.train.model for name in tuned_for):
        return ""
    return f" That rate suits {' and '.join(tuned_for)}. A larger model wants a lower train.learning_rate."


# For free text
EXPLORING = {"max_steps": 180, "learning_rate": 6e-5, "scale_rewards": "shared"}
FROM_SCRATCH = {"max_steps": 120, "learning_rate": 3e-5, "scale_rewards": "none"}
AFTER_WARM_UP = {"max_steps": 30, "learning_rate": 1e-5, "scale_rewards": "none"}
COMPARED, CHECKED = 32, 8  # Replies in a group. A check takes a request for each, and a comparison two in all.
WARM_UP_EPOCHS, WARM_UP_RATE, FEWEST_WARM_UP_STEPS, MOST_WARM_UP_STEPS = 2, 1e-4, 20, 500
TOKENS_A_WORD, USUAL_LENGTH = 3, 128
ANSWERS, REFERENCES, JUDGE = "the given answers", "the references", "the judge's own replies"


def warm_up_source(settings: Settings, task: TaskData) -> str | None:
    """What a student of free text imitates first. A bare reply would teach one that has tools to do without them."""
    free_text = settings.free_text
    if not (free_text and free_text.warm_up and settings.train.sft_steps):
        return None
    if task.answers or task.tools:
        return ANSWERS if task.answers else None
    if free_text.reference and any(reference_in(row, free_text.reference) is not None for row in task.train):
        return REFERENCES
    return JUDGE if settings.judge and can_write(settings.judge) else None


def planned_for_text(settings: Settings, task: TaskData, tokens_in: Callable[[str], int]) -> tuple[Settings, str]:
    """Like `planned`."""
    given, reward, judge, source = settings.given, settings.reward, settings.judge, warm_up_source(settings, task)
    plan: dict[str, Any] = {"warmup_steps": 0.04, **_schedule(settings, source)}
    plan["num_generations"] = CHECKED if reward.asked or reward.rubric else COMPARED
    plan["max_completion_length"] = _reply_length(settings, task, tokens_in)
    steps = WARM_UP_EPOCHS * len(task.answers or task.train) // settings.train.prompts_per_step
    plan["sft_steps"] = min(max(steps, FEWEST_WARM_UP_STEPS), MOST_WARM_UP_STEPS) if source else 0
    plan["sft_learning_rate"] = WARM_UP_RATE
    if "num_train_epochs" in given:
        del plan["max_steps"]
    settings = settings.unless_given(**plan)
    config = settings.train
    if judge and "cpu_bf16" not in judge.model_fields_set:
        settings = settings.model_copy(update={"judge": judge.model_copy(update={"cpu_bf16": config.cpu_bf16})})

    words = f"a warm-up of {config.sft_steps} steps on {source}, and then " if source else "no warm-up, and "
    words += f"{config.max_steps} steps" if config.max_steps > 0 else f"{config.num_train_epochs:g} epochs"
    words += f" of {config.prompts_per_step} prompts with {config.num_generations} replies each"
    return settings, f"The plan: {words}{_pace(config)}{_caution(settings, [SMALL])}"


def _schedule(settings: Settings, warm_up: str | None) -> dict[str, Any]:
    """With only a comparison to go by, a student does best to match the judge's probabilities, doubts and all.

    After a warm-up, those doubts would undo good replies. And other rewards are amounts, so scaling them would make as
    much of a judge's faintest liking as of its clearest.
    """
    if warm_up:
        return AFTER_WARM_UP
    only_compares = list(settings.reward.judged_weights) == ["comparison"] and not settings.reward.verifiers
    return EXPLORING if only_compares and not settings.train.normalizes_each_reward else FROM_SCRATCH


def _reply_length(settings: Settings, task: TaskData, tokens_in: Callable[[str], int]) -> int:
    """Room for the word limit, or else for all but the longest twentieth of the references, and half as much again."""
    free_text = settings.free_text
    if task.tools or not free_text:  # Calls and their results take tokens too.
        return settings.train.max_completion_length
    if free_text.max_words:
        return TOKENS_A_WORD * free_text.max_words + 4
    references = [reference_in(row, free_text.reference) for row in task.train[:1000] if free_text.reference]
    lengths = sorted(tokens_in(as_text(reference)) for reference in references if reference is not None)
    return lengths[int(0.95 * len(lengths))] * 3 // 2 + 8 if lengths else USUAL_LENGTH
