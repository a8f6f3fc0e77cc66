"""Whether a run's problems and their replies fit its student, found with the tokenizer alone."""

from grpo.episodes import Episodes
from grpo.group import Prompt
from grpo.text import Text
from launch.data import Data
from launch.settings import Settings
from problems.prompt import reply_text, student_prompt
from problems.record import Problem, answers_to


def check_lengths(settings: Settings, data: Data) -> list[str]:
    """Refuses a prompt that is too long, by its file and line. Returns a warning where a valid reply is."""
    text, least, warnings = Text(settings.train), {"confidence": 0.5, "reason": "It is so."}, []
    for name, task in data.tasks.items():
        own, replies = settings.all_tasks[name], {""}
        limit = own.train.get("max_completion_length", settings.train.max_completion_length)
        encode = Episodes(task.tools, text).dialect.encode if task.tools else text.encode
        extra = {field: value for field, value in least.items() if field in own.reward.fields}
        for item in [*task.train, *task.held_out, *task.answers, *task.development]:
            if isinstance(item, Problem):
                prompt: Prompt = student_prompt(item, settings.train.seed, own.reward.fields)
                replies.update(reply_text(item.question, answer, **extra) for answer in answers_to(item.question))  # type: ignore[arg-type]
            else:
                prompt = item.prompt or item.state
            text.check_fits(len(encode(prompt)), limit, data.place(item))
        tokens, longest = max((len(text.encode_bare(reply)) + 1, reply) for reply in replies)
        if tokens > limit:
            advice = "Raise train.max_completion_length."
            warnings.append(f"Warning: the reply {longest} takes {tokens} tokens, so it will be cut off. {advice}")
    return warnings
