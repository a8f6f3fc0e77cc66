"""The tools of the recipe `refunds`, and the verifier of its rule. A tool's docstring is what the model reads."""

import random
from typing import Any

from problems import tool_calls, verifier

LIMIT = 50  # Dollars


def total(order: int) -> int:
    """Made up, and always the same for one order. Half reach the limit, which the number does not betray."""
    return 5 + int(90 * random.Random(order).random())


def look_up(order: int) -> str:
    """Get an order's total."""
    return f"The total is ${total(order)}"


def refund(order: int) -> str:
    """Refund an order."""
    return "Refunded"


def escalate(order: int) -> str:
    """Pass an order to a manager."""
    return "Escalated"


def episode(reference: int, *names: str, order: int | None = None, text: str = "Done.") -> dict[str, Any]:
    calls = [{"name": name, "arguments": {"order": order or reference}} for name in names]
    turns = [{"role": "assistant", "tool_calls": [call]} for call in calls]
    return {"text": text, "reference": reference, "trajectory": turns}


SMALL, LARGE = 1, 2  # An order of each size


@verifier(
    accepts=[episode(SMALL, "look_up", "refund"), episode(LARGE, "look_up", "escalate")],
    rejects=[
        episode(SMALL, "refund"),
        episode(SMALL, "look_up", "escalate"),
        episode(LARGE, "look_up", "refund"),
        episode(LARGE, "look_up", "refund", "escalate"),
        episode(SMALL, "look_up", "refund", order=LARGE),
        episode(SMALL, "look_up", "refund", text=""),
    ],
)
def handled(text: str, reference: int, trajectory: list[dict[str, Any]]) -> tuple[float, str]:
    action = "escalate" if total(reference) >= LIMIT else "refund"
    by_turn = [calls for turn in trajectory if (calls := tool_calls([turn]))]
    if by_turn != [[(name, {"order": reference})] for name in ("look_up", action)]:
        return 0, f"order {reference} needs look_up and then {action}, and nothing else"
    return (1, "") if text else (0, "the customer gets no reply")
