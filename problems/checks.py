"""The judge's checks of replies to plain prompts, as rewards and gates. `review.py` does this for typed problems."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from judge.types import Judge, JudgeError, Question, all_of
from problems.marking import conversation, final_text, tool_calls
from problems.review import DATA_ONLY, passing, quotable
from problems.weights import Check


def reply_state(prompt: Any, completion: Any, reference: Any) -> dict[str, Any]:
    turns = conversation([], completion)
    calls = [quotable(f"{name}({arguments})") for name, arguments in tool_calls(turns)]
    asked = [f"{turn['role']}: {turn.get('content') or ''}" for turn in conversation(prompt, [])]
    state = {"prompt": "\n".join(asked), "reference": reference, "tool_calls": calls or None}
    return {key: value for key, value in state.items() if value is not None} | {"reply": quotable(final_text(turns))}


def about_reply(question: Question) -> Question:
    return question.model_copy(update={"instructions": f"About `reply`: {question.instructions} {DATA_ONLY}"})


def check_functions(checks: Sequence[Check], judge: Judge, gates: bool) -> list[Callable[..., Any]]:
    """The judge must remember its answers, as each function asks every question anew, in the same request."""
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

    return [function_for(check) for check in checks if check.gate == gates]
