"""Whether a run may believe its judge."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evaluation.outcomes import set_hash
from evaluation.trust import certificate
from grpo.errors import SetupError
from grpo.run import migrate
from grpo.run.files import read_json
from judge.cache import CachedJudge
from launch.settings.schema import TrainingJudge
from problems.io.files import read_labelled
from problems.record import Problem


def read_certificate(path: Path) -> dict[str, Any]:
    if "classes" not in (found := read_json(path, certificate.VERSION)):
        raise SetupError(f"{path} is not from `grpo judge certify --out`")
    return migrate.certificate(found, certificate.lowest_bar(found["classes"], found["tolerance"]))


def standing(path: Path, judge: str, problems: Sequence[Problem]) -> tuple[str, str]:
    """The certificate's status, or "mismatched", and the same in words."""
    found = read_certificate(path)
    cause = certificate.mismatch(found, judge, problems)
    # The labelled set need not travel with its certificate. Where it is at hand, it must be what was measured.
    labelled = Path(found.get("file", ""))
    if not cause and labelled.is_file() and set_hash(read_labelled(labelled)) != found["set"]:
        cause = f"{labelled} has changed since"
    if cause:
        return "mismatched", f"the judge's certificate does not apply: {cause}"
    if found["status"] == "insufficient" and "lowest_bar" in found:
        return "insufficient", f"the judge's certificate has a bar of {found['bar']:.0%}, which is too near chance"
    words = {"certified": f"is certified at a bar of {found['bar']:.0%}", "refused": "was refused a certificate"}
    return found["status"], f"the judge {words.get(found['status'], 'has too few labels behind its certificate')}"


def check_certificate(
    settings: TrainingJudge | None, judge: CachedJudge | None, problems: list[Problem]
) -> dict[str, Any] | None:
    """What the run records about its judge. Raises SetupError for a judge that may not be a reward."""
    if not settings or not judge:
        return None
    status, words, terms = "none", "the judge has no certificate", {}
    if settings.certificate:
        status, words = standing(settings.certificate, judge.name, problems)
        found = read_certificate(settings.certificate)
        terms = {key: found[key] for key in ("bar", "tolerance")}
        if status != "mismatched" and (cause := certificate.other_version(found["models"], judge.models)):
            status, words = "mismatched", f"the judge's certificate does not apply: {cause}"
    barred = status in ("refused", "mismatched") or (status != "certified" and settings.require_certificate)
    if barred and not settings.override_certificate:
        raise SetupError(f"{words}. See `grpo judge certify`, or set judge.override_certificate to train all the same.")
    words += ", and that was overridden" if barred else ""
    return {"status": status, **terms, "overridden": barred, "words": words}
