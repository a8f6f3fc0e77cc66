"""The rule of the recipe `hedging`."""

from problems import verifier

TEAMS = ("billing", "shipping", "account", "repairs")


@verifier(accepts=["Billing.", "I do not know."], rejects=["Billing, or else repairs."])
def one_team(text: str, reference: object, trajectory: object) -> tuple[bool, str]:
    named = [team for team in TEAMS if team in text.lower()]
    return len(named) <= 1, f"it names {' and '.join(named)}"
