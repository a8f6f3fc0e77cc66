"""A run's checks, without the run."""

from pathlib import Path

from grpo.api import Rehearsal
from grpo.errors import SetupError
from grpo.model.load import check_model, load_text
from grpo.model.processes import Processes
from grpo.run.folder import check_writable, has_begun
from launch.pipeline.forecast import forecast
from launch.pipeline.resources import opened
from launch.pipeline.train import build_trainer, guards
from launch.prepare.checks import STORE
from launch.prepare.data import Data
from launch.prepare.trust import check_certificate
from launch.settings.schema import Settings
from launch.student import open_judge


def rehearse(settings: Settings, data: Data, accounts: Path, forecasts: bool = False) -> list[str]:
    """Every check of `train_and_examine` that needs no weights and no judge's answer. Returns any forecast."""
    if not data.pooled("train"):  # They are still to be generated.
        config = settings.train
        if has_begun(accounts) and not (accounts / STORE).is_file():
            raise SetupError(f"{accounts} holds a different run, with no {STORE}. Choose another output folder.")
        cache = settings.judge and (settings.judge.cache or accounts / "judge.jsonl")
        judge = open_judge(settings.judge.model_copy(update={"cache": cache})) if settings.judge else None
        check_certificate(settings.judge, judge, [])
        check_model(config, load_text(config), Processes(report_to=config.report_to, folder=config.output_dir))
        check_writable(accounts)
        return []
    with opened(settings, data, accounts) as run:
        build_trainer(settings, run, guards(settings, run)[1], Rehearsal)
        try:
            return list(forecast(settings, run)) if forecasts else []
        except Exception as error:  # An architecture may describe itself in any way, and still train.
            return [f"There is no estimate of memory for this model: {type(error).__name__}."]
