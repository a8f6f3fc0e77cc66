"""`grpo train` and `grpo init`."""

import os
from argparse import Namespace
from pathlib import Path

from evaluation.render.summary import closing_summary
from evaluation.result import outcomes_of
from grpo.errors import SetupError
from grpo.run.files import read_json
from judge.meter import Usage
from launch.inputs import costs
from launch.inputs.checks import load_data
from launch.pipeline.start import start
from launch.settings.load import RECIPES, load_settings


def run_train(args: Namespace) -> None:
    settings = load_settings(args.recipe, args.set, args.out)
    if args.dry_run:
        data = load_data(settings)
        for note in data.notes:
            print(note)
        for name, task in data.tasks.items():
            if task.train:
                print(f"{name or 'Problems'}: {len(task.train)} to train on, and {len(task.held_out)} held out")
        print(*costs.forecast(settings, data), "No fault found.", sep="\n")
        return
    result, folder = start(settings), Path(settings.train.output_dir)
    if os.environ.get("RANK", "0") == "0":
        before, after = (outcomes_of(read_json(folder / f"eval-{when}.json", 1)) for when in ("before", "after"))
        print(closing_summary(result, before, after))
        if result["judge"]["usage"]["requests"]:
            print(f"The judge: {Usage(**result['judge']['usage'])}.")
        print(f"The model is in {folder / 'model'}, and the report is {folder / 'report.html'}.")


def run_init(args: Namespace) -> None:
    template = RECIPES / "init" / ("plain.toml" if args.plain else "typed.toml")
    try:
        with args.file.open("xb") as file:
            file.write(template.read_bytes())
    except OSError as error:
        raise SetupError(f"cannot write {args.file}: {error.strerror}. Choose another name.") from error
    print(f"Wrote {args.file}. Point it at your problems, then run: grpo train {args.file}")
