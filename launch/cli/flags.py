"""Every subcommand and its flags."""

import argparse
import math
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any


def parser() -> argparse.ArgumentParser:
    about = "Train a small language model against a typed judge or verifiers."
    parser = argparse.ArgumentParser(prog="grpo", description=about)
    parser.add_argument("--version", action="version", version=f"typed-grpo {_version()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    add = command(commands, "train", "train:run_train", "train a model; run it again to resume")
    add("recipe", metavar="SOURCE", help="a bundled recipe, such as quickstart; a settings file; a table; or problems")
    table(add, required=False)
    add("--judge", metavar="SPEC", help="teaches the rows that have no label, such as local:google/flan-t5-base")
    add("--url", metavar="BASE", help="the judge's address, ending in /v1")
    brief(add)
    add("--eval", metavar="FILE", help="held-out rows (default: a fifth of the training rows)")
    add("--out", metavar="DIR", help="the run's folder (default: runs/NAME)")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="override a setting: train.max_steps=5")
    add("--dry-run", action="store_true", help="check the settings and problems, list the keys, estimate the cost")

    add = command(commands, "predict", "models:run_predict", "label a table with a student; run it again to resume")
    add("model", metavar="MODEL", help="a run's folder, or an export")
    add("table", type=Path, metavar="TABLE")
    add("--out", type=Path, required=True, metavar="FILE", help="ends in .csv, .tsv, .jsonl, .xlsx or .parquet")
    add("--probabilities", action="store_true", help="add a column for every option")
    add("--encoding", metavar="NAME", help="the table's, such as cp1251 (default: detected)")
    add("--force", action="store_true", help="overwrite --out")
    student(add)

    add = command(commands, "init", "train:run_init", "write a short settings file to start from")
    add("file", type=Path, nargs="?", default=Path("grpo.toml"), metavar="FILE", help="default: %(default)s")
    add("--plain", action="store_true", help="for plain prompts and a verifier, not typed problems and a judge")

    about = "train on Modal's GPUs; run it again to resume"
    modal = commands.add_parser("modal", help=about, description=about)
    modal.set_defaults(run="modal:run_modal")
    add = modal.add_mutually_exclusive_group(required=True).add_argument
    add("recipe", nargs="?", metavar="RECIPE_OR_TOML")
    add("--list", action="store_true", help="list the runs there")
    add("--follow", metavar="NAME", help="print a run's output until it ends")
    add("--fetch", metavar="NAME", help="copy a run's folder here, without its checkpoints")
    add = modal.add_argument
    add("--gpu", default="H100", help="such as H100:2 for two (default: %(default)s)")
    add("--hours", type=float, default=2, help="the time limit, up to 24 (default: %(default)s)")
    add("--name", help="the run's name (default: the recipe's or file's)")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="override a setting: train.max_steps=5")
    add("--detach", action="store_true", help="return once the run is submitted, and leave it running")
    add("--dry-run", action="store_true", help="check and print the job; needs no account")
    add("--out", type=Path, metavar="DIR", help="for --fetch (default: runs/NAME)")

    _add_problems(commands)
    _add_judge(commands)
    _add_results(commands)
    return parser


def _add_problems(commands: argparse._SubParsersAction) -> None:
    problems = commands.add_parser("problems", help="import, generate, check, select and export problems")
    tools = problems.add_subparsers(required=True, metavar="COMMAND")
    template = {"metavar": "TEMPLATE", "help": "for plain rows with no prompt column, such as '{question}'"}

    add = command(tools, "import", "problems:run_import", "turn a table into problems")
    add("table", type=Path, metavar="TABLE")
    table(add, required=True)
    add("--out", type=Path, required=True, metavar="FILE")
    add("--wrong-options", type=positive(int), metavar="N", help="offer the right option and N random others")
    add("--task", metavar="NAME", help="a name to record with each problem")
    add("--seed", type=int, default=0, help="for --wrong-options")
    add("--force", action="store_true", help="overwrite FILE")

    add = command(tools, "check", "problems:run_check", "validate files of problems and count their labels")
    add("files", type=Path, nargs="+", metavar="FILE")
    add("--prompt", **template)

    add = command(tools, "split", "problems:run_split", "split NAME.jsonl into NAME.train.jsonl and NAME.test.jsonl")
    add("file", type=Path, metavar="FILE")
    add("--test-size", type=positive(float), default=0.2, metavar="N", help="a fraction or a count (default: 0.2)")
    add("--out", type=Path, metavar="DIR", help="default: beside FILE")
    add("--seed", type=int, default=0)
    add("--prompt", **template)
    add("--force", action="store_true", help="overwrite the two files")

    add = command(tools, "decontaminate", "problems:run_decontaminate", "remove problems that are held out too")
    add("file", type=Path, metavar="FILE")
    add("--against", type=Path, nargs="+", required=True, metavar="HELD_OUT")
    add("--out", type=Path, required=True, metavar="FILE")
    add("--prompt", **template)
    add("--force", action="store_true", help="overwrite --out")

    add = command(tools, "plant", "problems:run_plant", "pair each problem with one that has a planted instruction")
    add("file", type=Path, metavar="FILE")
    add("--wordings", choices=("train", "test"), required=True, help="the two sets have no phrase in common")
    add("--out", type=Path, required=True, metavar="FILE")
    add("--prompt", **template)
    add("--seed", type=int, default=0)
    add("--force", action="store_true", help="overwrite --out")

    def from_settings(name: str, run: str, about: str, out: str) -> Callable[..., object]:
        add = command(tools, name, run, about)
        add("recipe", metavar="RECIPE_OR_TOML")
        add("--out", type=Path, required=True, metavar=out)
        add("--set", action="append", default=[], metavar="KEY=VALUE", help="override a setting: train.model=runs/a")
        add("--task", default="", metavar="NAME", help="which, if there are several")
        add("--force", action="store_true", help="overwrite --out")
        return add

    samples = {"type": positive(int), "metavar": "N", "help": "replies to each (default: train.num_generations)"}
    add = from_settings("select", "problems:run_select", "keep the prompts that a model sometimes solves", "FILE")
    add("--samples", **samples)
    add("--low", type=float, default=0.2, metavar="SHARE", help="default: %(default)s")
    add("--high", type=float, default=0.8, metavar="SHARE", help="default: %(default)s")
    add = from_settings("pairs", "problems:run_pairs", "mine a model's own samples for DPO's pairs", "FILE")
    add("--samples", **samples)
    from_settings("export", "problems:run_environment", "write an environment for the package verifiers", "DIR")

    add = command(tools, "generate", "problems:run_generate", "have a model write problems; run it again to top up")
    add("--task", metavar="TEXT", help="what the student should learn, in your own words")
    question(add, "your own, for every problem (default: the model writes one for each)")
    add("--count", type=positive(int), default=300, metavar="N", help="in FILE, for this task (default: 300)")
    add("--out", type=Path, required=True, metavar="FILE")
    add("--kinds", nargs="+", choices=KINDS, default=KINDS, help="default: all three, in equal shares")
    add("--model", default="deepseek/deepseek-v4.1-flash", help="default: %(default)s")
    add("--url", metavar="BASE", help="an OpenAI-compatible endpoint, ending in /v1 (default: OpenRouter)")
    add("--max-cost", type=positive(float), metavar="USD", help="a cap on all that is ever spent on FILE")
    add("--seed", type=int, default=0, help="for the styles that are asked for")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a connection setting: concurrency=2")


def _add_judge(commands: argparse._SubParsersAction) -> None:
    judge = commands.add_parser("judge", help="ask or certify a judge, or have it audit a verifier")
    judges = judge.add_subparsers(required=True, metavar="COMMAND")
    add = command(judges, "ask", "judge:run_ask", "print a judge's answer to each problem, as JSON Lines")
    add("file", type=Path, metavar="FILE")
    add("--judge", required=True, metavar="SPEC", help="local:, student:, systemone: or chat:MODEL; mock; or replay")
    connection(add)

    add = command(judges, "certify", "judge:run_certify", "measure a judge against labels")
    add("file", type=Path, metavar="FILE", help='labelled problems; or without --judge, rows of "label" and "verdict"')
    add("--judge", metavar="SPEC")
    connection(add)
    add("--bar", type=float, default=0.8, help="the rate that each true answer must reach (default: %(default)s)")
    add("--tolerance", type=int, default=0, metavar="N", help="levels by which a score may miss (default: 0)")
    add("--out", type=Path, metavar="FILE", help="write the certificate, for judge.certificate")
    add("--json", action="store_true")

    add = command(judges, "audit", "judge:run_audit", "have a judge look over a verifier's rejections in a run")
    add("run_folder", type=Path, metavar="RUN")
    add("--verifier", required=True, metavar="NAME")
    add("--judge", required=True, metavar="SPEC")
    connection(add)
    add("--sample", type=positive(int), default=50, metavar="N", help="how many to ask about (default: %(default)s)")
    add("--json", action="store_true")

    add = command(judges, "correct", "judge:run_correct", "correct a judged rate for the judge's errors")
    add("certificate", type=Path, metavar="CERTIFICATE")
    add("--passed", type=int, required=True, metavar="N", help="how many the judge passed, or gave the win")
    add("--of", type=positive(int), required=True, metavar="N")
    add("--json", action="store_true")


def _add_results(commands: argparse._SubParsersAction) -> None:
    add = command(commands, "eval", "models:run_eval", "score a model on a frozen set")
    add("model", metavar="MODEL", help="a run, model or adapter; or chat:MODEL, systemone:MODEL or local:MODEL")
    add("file", type=Path, metavar="FILE", help="typed problems; or a recipe or TOML, for its held-out set")
    add("--url", metavar="BASE", help="the model's address, ending in /v1")
    add("--judge", metavar="SPEC", help="also measure agreement with this judge")
    add("--judge-url", metavar="BASE")
    brief(add)
    add("--cache", type=Path, metavar="FILE", help="for the judge's answers")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of [judge], for either address")
    add("--samples", type=positive(int), default=0, metavar="N", help="also draw N replies to each, for pass@k")
    add("--max-tokens", type=positive(int), metavar="N", help="for a reply (default: 96)")
    add("--fields", nargs="*", choices=("confidence", "reason"), help="to ask for (default: as it was trained)")
    add("--out", type=Path, metavar="FILE", help="keep the scores and every problem's row, for grpo compare")
    add("--include-trained", action="store_true", help="also score problems that the model was trained on")
    add("--wrong", type=Path, metavar="FILE", help="write every problem that it gets wrong to this CSV")
    add("--json", action="store_true")

    add = command(commands, "compare", "models:run_compare", "say whether one evaluation beats another")
    add("base", type=Path, metavar="BASE", help="a file from grpo eval, a run's eval-before.json, or a run")
    add("new", type=Path, nargs="+", metavar="NEW", help="likewise; several are repeats with different seeds")
    add("--gain", type=positive(float), default=5, metavar="POINTS", help="a gain to size the set for (default: 5)")
    add("--json", action="store_true")

    add = command(commands, "report", "models:run_report", "write a run's report.html")
    add("run_folder", type=Path, metavar="RUN")

    add = command(commands, "serve", "serve:run_serve", "answer over HTTP, to OpenAI's and TypeSafe's clients")
    add("model", metavar="MODEL", help="a run's folder, an export, local:MODEL, or mock")
    add("--host", default="127.0.0.1", help="any but loopback needs a key in GRPO_API_KEY (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    student(add)

    add = command(commands, "export", "models:run_export", "write a run's model for Hugging Face and Ollama")
    add("run_folder", type=Path, metavar="RUN")
    add("--out", type=Path, required=True, metavar="DIR")
    add("--improving", action="store_true", help="instead, each checkpoint that beats its parent by the anchor")
    add("--force", action="store_true", help="replace an earlier export")
    add("--trust-remote-code", action="store_true", help="run the Python code that comes with the model")

    add = command(commands, "doctor", "doctor:run_doctor", "check this machine's fast paths")
    add("model", nargs="?", metavar="MODEL", help="default: a small random Qwen3.5, which needs no download")


def _version() -> str:
    try:
        return metadata.version("typed-grpo")
    except metadata.PackageNotFoundError:  # As on Modal, where the packages are mounted and not installed
        return "(not installed)"


# Flags that several subcommands have.

KINDS = ("choice", "decision", "score")
MANY = {"action": "extend", "nargs": "+", "default": []}


class _Once(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, given: argparse.Namespace, value: Any, flag: Any = None
    ) -> None:
        if getattr(given, self.dest) is not None:
            parser.error(f"this command takes {flag} once")
        setattr(given, self.dest, value)


def command(group: argparse._SubParsersAction, name: str, run: str, about: str) -> Callable[..., object]:
    sub = group.add_parser(name, help=about, description=about)
    sub.set_defaults(run=run)
    return sub.add_argument


def table(add: Callable[..., object], required: bool) -> None:
    add("--state", action="append", required=required, metavar="COL", help="the column to ask about; may repeat")
    add("--label", action="append", metavar="COL", help="the column with the true answer, if there is one")
    add("--question", action="append", required=required, metavar="TEXT", help="what to ask; may repeat with --label")
    add("--type", action="append", dest="kind", choices=(*KINDS, "tags"), help="default: by the labels")
    _options(add, "append")
    add("--keep", **MANY, metavar="LABEL", help="take only the rows with these labels")
    add("--rename", **MANY, metavar="OLD=NEW", help="rename labels; giving two the same name merges them")
    add("--family", metavar="COL", help="rows that agree in this column stay on one side of a split")
    add("--encoding", metavar="NAME", help="the table's, such as cp1251 (default: detected)")
    add("--skip-bad", action="store_true", help="list bad rows and use the rest, instead of stopping")


def question(add: Callable[..., object], about: str) -> None:
    add("--question", action=_Once, metavar="TEXT", help=about)
    add("--type", dest="kind", choices=KINDS, help="default: decision if the options are yes and no, else choice")
    _options(add, _Once)


def _options(add: Callable[..., object], action: Any) -> None:
    add("--options", **MANY, metavar="NAME", help="every option, or a score's levels from lowest to highest")
    add("--options-file", action=action, type=Path, metavar="FILE", help="the same, as lines of 'name: description'")


def student(add: Callable[..., object]) -> None:
    """For the commands that put one to work."""
    add("--state", action="append", metavar="COL", help="the column to ask about (default: as it was trained)")
    question(add, "default: what it was trained on")
    add("--fallback", metavar="SPEC", help="a judge, which answers where the student is unsure")
    add("--agreement", type=float, metavar="SHARE", help="with that judge, to be met overall (default: 0.95)")
    add("--calibration", type=Path, metavar="TABLE", help="rows like those to come, by which to choose the threshold")
    add("--escalated", type=Path, metavar="FILE", help="keep the judge's answers here, as problems to train on")
    connection(add)


def brief(add: Callable[..., object]) -> None:
    add("--guidelines", type=Path, metavar="FILE", help="text that the judge is shown each time")
    add("--examples", type=Path, metavar="FILE", help="likewise a few labelled problems, or a table of text and answer")


def connection(add: Callable[..., object]) -> None:
    add("--url", metavar="BASE", help="the judge's address, ending in /v1")
    add("--cache", type=Path, metavar="FILE", help="keep answers here, and ask for none twice")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of [judge]: max_cost=1")
    brief(add)


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return kind(text)

    return number
