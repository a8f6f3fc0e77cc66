"""A run straight from a table: its rows as problems, and the settings that follow from them."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from launch.settings.schema import Settings
from problems.demonstrations import written_replies
from problems.io.files import SHOWN_FAULTS
from problems.io.importer import UNLABELLED, Import, Imported
from problems.io.questions import abridged, import_table
from problems.record import Problem, ProblemError, answers_to, by_question

MAX_HELD_OUT, MAX_DEVELOPMENT, DEVELOPMENT_SHARE = 1000, 300, 0.1
MIN_DEVELOPMENT = 20  # Fewer rows would choose a checkpoint by luck, and are better trained on.

# By the most training rows that each suits: problems in a step, the learning rate, and epochs
SIZES = ((1000, 4, 1e-4, 1), (4000, 8, 2e-4, 1), (math.inf, 16, 3e-4, 2))
# A run has more epochs if those would show it too few rows of each option. But it sees no more rows than two cores can
# read in about 40 minutes, which is more if they multiply in bf16.
ROWS_AN_OPTION, MAX_EPOCHS, MIN_STEPS, MAX_ROWS_SEEN, MAX_ROWS_SEEN_IN_BF16 = 150, 3, 60, 10_000, 12_800
SAMPLED_RATE = 2e-5  # Sampled groups collapse at the rates above.
TUNED_FOR = "SmolLM2-135M"


def read_table_problems(
    path: Path, hows: list[Import], skip_bad: bool, notes: list[str], like: Imported | None
) -> Imported:
    found = import_table(path, hows, like)
    if found.faults and (not skip_bad or not found.problems):
        advice = f"Fix the bad rows ({len(found.faults)} in all), or pass --skip-bad."
        raise ProblemError("\n".join([*found.faults[:SHOWN_FAULTS], advice]))
    others = [note for note in found.notes if not note.endswith(UNLABELLED)]
    if len(others) < len(found.notes):
        notes.append(f"{path}: {len(found.notes) - len(others)} rows have no label.")
    notes += abridged([*others, *(f"{fault} (skipped)" for fault in found.faults)])
    return found


def planned(
    settings: Settings, problems: list[Problem], tokens_in: Callable[[str], int], bf16: bool = False
) -> tuple[Settings, str]:
    """With values that suit these training problems for what the user has not set, and those in words."""
    given, config = settings.given, settings.train
    batch, rate, epochs = next(sizes for most, *sizes in SIZES if len(problems) <= most)
    batch = config.prompts_per_step if "prompts_per_step" in given else int(batch)
    bf16 = config.cpu_bf16 if "cpu_bf16" in given else bf16
    firsts, fields = [alike[0] for alike in by_question(problems).values()], settings.reward.fields
    wanted = max(int(epochs) * len(problems), ROWS_AN_OPTION * sum(len(own.question.options()) for own in firsts))
    most = min(MAX_EPOCHS * len(problems), MAX_ROWS_SEEN_IN_BF16 if bf16 else MAX_ROWS_SEEN)
    steps = max(MIN_STEPS, min(wanted, most) // batch)
    if given & {"max_steps", "num_train_epochs"}:
        steps = config.max_steps if config.max_steps > 0 else math.ceil(config.num_train_epochs * len(problems) / batch)

    replies = [reply for own in firsts for reply in written_replies(own, answers_to(own.question), 0, fields)]
    longest = max(map(tokens_in, replies))
    length = longest + (48 if fields else 2)  # The stop token, and room for a reason

    plan: dict[str, Any] = {"prompts_per_step": batch, "max_steps": steps, "cpu_bf16": bf16}
    plan["learning_rate"] = rate if config.objective in ("exact", "sft") else SAMPLED_RATE
    plan |= {"warmup_steps": min(steps // 12, 30), "max_completion_length": length}
    config = replace(config, **{key: value for key, value in plan.items() if key not in given})
    words = f"{config.max_steps} steps of {batch} rows ({config.max_steps * batch / len(problems):.1f} epochs)"
    words += ", in bf16" if bf16 else ""
    words += f", at a rate of {config.learning_rate:g}, with replies of up to {config.max_completion_length} tokens."
    if config.max_completion_length <= longest:
        words += f" That cuts some off: raise train.max_completion_length above {longest}."
    if TUNED_FOR not in config.model and "learning_rate" not in given:
        words += f" That rate suits {TUNED_FOR}. A larger model wants a lower train.learning_rate."
    return settings.model_copy(update={"train": config}), f"The plan: {words}"
