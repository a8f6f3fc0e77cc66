"""The judge's checks of replies to plain prompts, as rewards and gates. `review.py` does this for typed problems."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from judge.thinking import only_thinks, spoken
from judge.types import Judge, JudgeError, Question, all_of
from problems.rewards.review import DATA_ONLY, passing, quotable
from problems.rewards.settings import Check
from problems.verifiers.marking import conversation, final_text, final_texts, tool_calls


def reply_state(prompt: Any, completion: Any, reference: Any, text: str | None = None) -> dict[str, Any]:
    turns = conversation([], completion)
    calls = [quotable(f"{name}({arguments})") for name, arguments in tool_calls(turns)]
    asked = [f"{turn['role']}: {turn.get('content') or ''}" for turn in conversation(prompt, [])]
    state = {"prompt": "\n".join(asked), "reference": reference, "tool_calls": calls or None}
    reply = spoken(final_text(turns) if text is None else text)
    return {key: value for key, value in state.items() if value is not None} | {"reply": quotable(reply)}


def about_reply(question: Question) -> Question:
    return question.model_copy(update={"instructions": f"About `reply`: {question.instructions} {DATA_ONLY}"})


def check_functions(checks: Sequence[Check], judge: Judge) -> tuple[list[Any], list[Any]]:
    """Rewards and gates. The judge must remember its answers, as each of them asks every question anew."""
    questions = {check.name: about_reply(check.question) for check in checks}

    def function_for(check: Check) -> Callable[..., Any]:
        async def one(*reply: Any) -> float | None:
            if only_thinks(reply[-1]):
                return 0.0
            with suppress(JudgeError):
                chance = passing(check, (await judge.ask(reply_state(*reply), questions)).answers[check.name])
                return chance > 0.5 if check.gate else chance
            return None

        async def function(**columns: Any) -> list[float | None]:
            replies = columns["prompts"], columns["completions"], columns["judge_reference"], final_texts(columns)
            return await all_of(map(one, *replies))

        function.__name__ = check.name
        return function

    return [function_for(own) for own in checks if not own.gate], [function_for(own) for own in checks if own.gate]
