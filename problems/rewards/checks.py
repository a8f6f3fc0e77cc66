"""The judge's checks of replies to plain prompts, as rewards and gates. `review.py` does this for typed problems."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from judge.types import Judge, JudgeError, Question, all_of
from problems.rewards.review import DATA_ONLY, passing, quotable
from problems.rewards.settings import Check
from problems.verifiers.marking import conversation, final_text, tool_calls


def reply_state(prompt: Any, completion: Any, reference: Any) -> dict[str, Any]:
    turns = conversation([], completion)
    calls = [quotable(f"{name}({arguments})") for name, arguments in tool_calls(turns)]
    asked = [f"{turn['role']}: {turn.get('content') or ''}" for turn in conversation(prompt, [])]
    state = {"prompt": "\n".join(asked), "reference": reference, "tool_calls": calls or None}
    return {key: value for key, value in state.items() if value is not None} | {"reply": quotable(final_text(turns))}


def about_reply(question: Question) -> Question:
    return question.model_copy(update={"instructions": f"About `reply`: {question.instructions} {DATA_ONLY}"})


def check_functions(checks: Sequence[Check], judge: Judge) -> tuple[list[Any], list[Any]]:
    """Rewards and gates. The judge must remember its answers, as each of them asks every question anew."""
    questions = {check.name: about_reply(check.question) for check in checks}

    def function_for(check: Check) -> Callable[..., Any]:
        async def one(*reply: Any) -> float | None:
            with suppress(JudgeError):
                chance = passing(check, (await judge.ask(reply_state(*reply), questions)).answers[check.name])
                return chance > 0.5 if check.gate else chance
            return None

        async def function(prompts: Any, completions: Any, judge_reference: Any, **_: Any) -> list[float | None]:
            return await all_of(map(one, prompts, completions, judge_reference))

        function.__name__ = check.name
        return function

    return [function_for(own) for own in checks if not own.gate], [function_for(own) for own in checks if own.gate]
