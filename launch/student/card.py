"""student.json: what a model was asked in training, and how. It travels with the weights."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from grpo.config import Config
from grpo.errors import SetupError
from grpo.run import migrate
from grpo.run.files import read_json, write_json
from judge.types import Question, as_text
from problems.io.files import distinct
from problems.io.importer import NAME
from problems.io.questions import MAX_QUESTIONS
from problems.prompt import LATEST_VERSION, PromptFormat
from problems.record import Problem, by_question

CARD, VERSION = "student.json", 1
# A question belongs to the task, and not to some rows, if it is asked of this many. In a small set, a fifth will do.
COMMON, COMMON_IN_A_SMALL_SET = 10, 3
# The settings by which `grpo eval` marks free text. None names a file or an address, as a card may be a stranger's.
MARKING = {"reward": {"checks", "rubric"}, "free_text": {"reference", "label", "max_words"}}


@dataclass(frozen=True)
class StudentSpec:
    """What a student is for."""

    questions: dict[str, Question] = field(default_factory=dict)  # By name. Empty if it was trained on too many.
    state: Sequence[str] = ()  # The columns that a table's row becomes a state by, if they are known
    temperature: float = 1.0  # Its answers' log-probabilities are divided by this.
    public: Sequence[str] | None = None  # The questions that give no row away, which an export may hold. None: unknown


@dataclass(frozen=True)
class Writing:
    """How a student of plain prompts is asked."""

    prompt: str | None = None  # The template, if there was one
    system: str | None = None
    max_tokens: int = 512
    uses_tools: bool = False
    marking: dict[str, dict[str, Any]] = field(default_factory=dict)  # For free text, by table, those of MARKING


def spec_for(problems: Sequence[Problem], columns: Sequence[str], parent: StudentSpec) -> StudentSpec:
    """Of a student of these problems. `columns` are their table's, and `parent` is of the model that it began as."""
    groups = list(by_question(distinct(problems)).values())
    if not 0 < len(groups) <= MAX_QUESTIONS:
        return StudentSpec(state=columns)
    new = [group[0] for group in groups if group[0].question not in parent.questions.values()]
    # If it goes on with any of its parent's questions, it keeps those that these rows lack too.
    kept = parent.questions if len(new) < len(groups) else {}
    questions = kept | {name: problem.question for name, problem in zip(_names(new, len(kept)), new, strict=True)}

    enough = 1 if columns else min(COMMON, max(COMMON_IN_A_SMALL_SET, len(problems) // 5))  # A table's are its flags.
    common = [group[0].question for group in groups if len(group) >= enough]
    common += [parent.questions[name] for name in parent.public or ()]
    public = [name for name, question in questions.items() if question in common]
    return StudentSpec(questions, columns or (parent.state if kept else _keys_of(problems)), public=public)


def _keys_of(problems: Sequence[Problem]) -> list[str]:
    """Of the first state, if it has several and the others are of its kind. A mixed file has no columns of its own."""
    first, *others = (list(problem.state) if isinstance(problem.state, dict) else [] for problem in problems)
    return first if len(first) > 1 and all(set(keys) & set(first) for keys in others) else []


def _names(problems: Sequence[Problem], earlier: int) -> list[str]:
    """For their questions: the names of their columns or tasks if those tell them apart, or else numbers."""
    names = [as_text(problem.meta.get(NAME)) or problem.task or "" for problem in problems]
    if len(set(names) - {""}) == len(names):
        return names
    total = earlier + len(names)
    return [f"q{number + 1}" for number in range(earlier, total)] if total > 1 else ["answer"]


def write_card(
    model: Path, config: Config, prompt_format: PromptFormat | None, spec: StudentSpec, writing: Writing | None = None
) -> None:
    """`writing` takes the place of `prompt_format` for a model that was trained on no typed problems."""
    prompt = prompt_format or PromptFormat()
    card = {"typed": prompt_format is not None, "prompt_version": prompt.version, "fields": list(prompt.fields)}
    card |= {"frames_replies": True, "unlisted": [question.model_dump() for question in prompt.unlisted]}
    card |= {"chat_template_kwargs": config.chat_template_kwargs, "load_in_4bit": config.load_in_4bit}
    card |= {"writing": asdict(writing)} if writing else {}
    write_json(model / CARD, {"version": VERSION, **card, **TypeAdapter(StudentSpec).dump_python(spec, mode="json")})


def read_card(model: str) -> dict[str, Any] | None:
    """A checkpoint has its run's card, but for the temperature, which holds only for the weights it was fitted to."""
    if not (folder := trained_folder(model)):
        run = Path(model).parent.parent
        card = Path(model).parent.name == "checkpoints" and (read_card(str(run)) or read_card(str(run / "best")))
        return card | {"temperature": 1.0} if card else None
    card = migrate.student(read_json(folder / CARD, VERSION))
    if card.get("prompt_version", 1) > LATEST_VERSION:
        raise SetupError(f"{model} was trained on a prompt from a newer typed-grpo. Upgrade to use it.")
    return card


def prompt_format_of(card: dict[str, Any]) -> PromptFormat:
    unlisted = TypeAdapter(list[Question]).validate_python(card.get("unlisted", []))
    return PromptFormat(card.get("prompt_version", 1), tuple(card.get("fields", ())), unlisted)


def spec_of(card: dict[str, Any] | None) -> StudentSpec:
    return TypeAdapter(StudentSpec).validate_python(card or {})


def writing_of(card: dict[str, Any] | None) -> Writing | None:
    """None unless the model writes free text."""
    if not card or card.get("typed", True):
        return None
    return TypeAdapter(Writing).validate_python(card.get("writing", {}))


def name_of(model: str) -> str:
    return next(part for part in reversed(Path(model).resolve().parts) if part != "model")


def trained_folder(model: str) -> Path | None:
    """`model` may be a run's folder."""
    return next((folder for folder in (Path(model), Path(model, "model")) if (folder / CARD).is_file()), None)
