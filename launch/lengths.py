"""Whether a run's problems and their replies fit its student, found with the tokenizer alone."""

from grpo.text import Text
from launch.data import Data
from launch.settings import Settings
from problems.prompt import reply_text, student_prompt
from problems.record import answers_to


def check_lengths(settings: Settings, data: Data) -> list[str]:
    """Refuses a prompt that is too long, by its file and line. Returns a warning if a valid reply is."""
    config, fields, replies = settings.train, settings.reward.fields, set[str]()
    text, least = Text(config), {"confidence": 0.5, "reason": "It is so."}
    for problem in [*data.train, *data.held_out, *data.answers, *data.development]:
        prompt = text.encode(student_prompt(problem, config.seed, fields))
        text.check_fits(len(prompt), config.max_completion_length, data.places[problem.id])
        extra = {name: value for name, value in least.items() if name in fields}
        replies.update(reply_text(problem.question, answer, **extra) for answer in answers_to(problem.question))  # type: ignore[arg-type]
    tokens, longest = max((len(text.encode_bare(reply)) + 1, reply) for reply in replies)
    if tokens <= config.max_completion_length:
        return []
    return [
        f"Warning: the reply {longest} takes {tokens} tokens, so it will be cut off. Raise train.max_completion_length."
    ]
