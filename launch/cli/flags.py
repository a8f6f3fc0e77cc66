"""Every subcommand and its flags. docs/commands.md describes the same, with examples."""

import argparse
import math
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

from grpo.errors import SetupError

KINDS = ("choice", "decision", "score")
TYPES = dict.fromkeys(("FILE", "DIR", "TABLE", "RUN"), Path) | {"SHARE": float}  # By a value's name in the help
REPEATS: dict[str, Any] = {"action": "append", "default": []}  # --flag A --flag B
SEVERAL: dict[str, Any] = {"action": "extend", "nargs": "+", "default": []}  # The same, or --flag A B

Flag = tuple[str, dict[str, Any]]  # What `add_argument` takes


def flag(usage: str, about: str, **options: Any) -> Flag:
    """`usage` is "--switch", "--flag VALUE", or for an argument that has no flag, "name VALUE"."""
    name, _, value = usage.partition(" ")
    about += " (default: %(default)s)" if options.get("default") else ""
    takes = {"metavar": value, "type": TYPES.get(value, str)} if value else {"action": "store_true"}
    return name, {"help": about, **takes, **options}


class Parser(argparse.ArgumentParser):
    def flag(self, usage: str, about: str, **options: Any) -> None:
        self.share(flag(usage, about, **options))

    def share(self, *flags: Flag) -> None:
        for name, options in flags:
            self.add_argument(name, **options)

    def error(self, message: str) -> NoReturn:
        raise SetupError(f"{message}. See `{self.prog} --help`.")


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return kind(text)

    return number


FORCE = flag("--force", "replace what is at --out already")
JSON = flag("--json", "print the result as JSON")
SEED = flag("--seed N", "the seed of the random choices (default: 0)", type=int, default=0)
OUT = flag("--out FILE", "the file to write", required=True)
PROBLEMS = flag("file FILE", "a file of problems")
RUN = flag("run_folder RUN", "a run's folder")
RECIPE = flag("recipe RECIPE_OR_TOML", "the name of a bundled recipe, or a settings file")
SET = flag("--set KEY=VALUE", "change a setting, as in train.max_steps=5; may repeat", **REPEATS)
TASK = flag("--task NAME", "which task, if the settings have several", default="")
PROMPT = flag("--prompt TEMPLATE", "makes a prompt of a row that has no prompt column, as in '{question}'")
ENCODING = flag("--encoding NAME", "the table's text encoding, such as cp1251")
URL = flag("--url BASE", "the judge's address, ending in /v1")
CACHE = flag("--cache FILE", "keep the judge's answers here, so that none is asked for twice")
SET_JUDGE = flag("--set KEY=VALUE", "change a setting of [judge], as in max_cost=1; may repeat", **REPEATS)
SPECS = "local:MODEL, systemone:MODEL, chat:MODEL, student:FOLDER, file.py:name, mock or replay"
GUIDANCE = (
    flag("--guidelines FILE", "a text that the judge is shown with every question"),
    flag("--examples FILE", "labelled problems, or a table of text and answer, that the judge is shown too"),
)
CONNECTION = URL, CACHE, SET_JUDGE, *GUIDANCE
OPTIONS = (
    flag("--options NAME", "the possible answers; for a score, its levels from lowest to highest", **SEVERAL),
    flag("--options-file FILE", "the possible answers, as lines of 'name: description'", **REPEATS),
)
QUESTION = (
    flag("--question TEXT", "what to ask about every row, with --options", **REPEATS),
    flag("--type KIND", "choice, decision or score (default: by the options)", choices=KINDS),
    *OPTIONS,
)
TABLE = (
    flag("--state COL", "the column with the text to ask about; may repeat", **REPEATS),
    flag("--question TEXT", "what to ask about every row; give one for each --label", **REPEATS),
    flag("--label COL", "the column with the true answer; may repeat", **REPEATS),
    flag("--type KIND", "choice, decision, score or tags (default: by labels)", choices=(*KINDS, "tags"), **REPEATS),
    *OPTIONS,
    flag("--keep LABEL", "take only the rows with these labels", **SEVERAL),
    flag("--rename OLD=NEW", "rename labels; giving two the same name merges them", **SEVERAL),
    flag("--family COL", "rows with the same value in this column stay on one side of a split"),
    flag("--skip-bad", "list the bad rows and use the rest, instead of stopping"),
    ENCODING,
)
FREE_TEXT = (
    flag("--prompt TEMPLATE", "for free text: makes each row's prompt from its columns, as in '{passage} {question}'"),
    flag("--check QUESTION", "the judge answers this about each reply; may repeat", **REPEATS),
    flag("--compare QUESTION", "the judge chooses among a prompt's replies by this"),
    flag("--rubric COL", "the column with each row's own criteria, one on each line"),
    flag("--reference COL", "the column with a good reply, which the judge sees and the warm-up imitates"),
    flag("--max-words N", "a longer reply ranks below every one that keeps the limit", type=positive(int)),
)
STUDENT = (
    flag("--state COL", "the column with the text to ask about (default: as in training)", **REPEATS),
    *QUESTION,
    flag("--fallback SPEC", f"a judge to answer where the student is unsure: {SPECS}"),
    flag("--agreement SHARE", "the share of all answers that must match that judge's (default: 0.95)"),
    flag("--calibration TABLE", "rows like those to come, from which to learn when the student is sure enough"),
    flag("--escalated FILE", "keep the judge's answers here, as problems to train on"),
    *CONNECTION,
)


def parser() -> Parser:
    grpo = Parser(prog="grpo", description="Train a small language model against a typed judge or verifiers.")
    grpo.add_argument("--version", action="version", version=f"typed-grpo {version_of('typed-grpo')}")
    commands = grpo.add_subparsers(required=True, metavar="COMMAND")

    def group(name: str, about: str) -> Any:
        return commands.add_parser(name, help=about, description=about).add_subparsers(required=True, metavar="COMMAND")

    _runs(partial(_command, commands, "runs"))
    _deploy(partial(_command, commands, "deploy"))
    _problems(partial(_command, group("problems", "make, check and select problems to train on"), "problems"))
    _judge(partial(_command, group("judge", "ask a judge, and measure how far it can be trusted"), "judge"))
    _modal(_command(commands, "modal", "modal", "train on GPUs rented from Modal; run it again to resume"))
    command = _command(commands, "doctor", "doctor", "check which fast paths work on this machine")
    command.flag("model MODEL", "the model to check them on (default: a small random one, with no download)", nargs="?")
    return grpo


def _command(commands: Any, module: str, name: str, about: str) -> Parser:
    """Its function is `run_NAME`, in that module of this folder."""
    command: Parser = commands.add_parser(name, help=about, description=about)
    command.set_defaults(run=f"launch.cli.{module}:run_{name}")
    return command


def _runs(add: Callable[[str, str], Parser]) -> None:
    command = add("train", "train a model; run it again to resume")
    command.flag("recipe SOURCE", "a bundled recipe such as quickstart, a settings file, a table or a file of problems")
    command.flag("--out DIR", "the run's folder (default: runs/NAME)", type=str)
    command.flag("--dry-run", "check the settings and problems, and estimate the cost and memory, without training")
    command.flag("--eval FILE", "the rows to hold out for evaluation (default: a fifth of the rows)", type=str)
    command.flag("--judge SPEC", f"answers the rows that have no label, or pays for free text: {SPECS}")
    command.share(URL, *GUIDANCE, SET, *TABLE, *FREE_TEXT)
    command.flag("--no-warm-up", "for free text: do not first imitate the references or the judge's own replies")
    command.flag("--second-judge SPEC", "for free text: gives an independent opinion of the held-out replies")
    command.flag("--second-url BASE", "that judge's address, ending in /v1")

    command = add("init", "write a short settings file to start from")
    command.flag("file FILE", "the file to write", nargs="?", default=Path("grpo.toml"))
    command.flag("--plain", "for plain prompts and a verifier, instead of typed problems and a judge")

    command = add("eval", "score a model on a set of problems")
    command.flag("model MODEL", "a run, model or adapter; or chat:MODEL, systemone:MODEL or local:MODEL")
    command.flag("file FILE", "typed problems or prompts; or a recipe or settings file, for its held-out rows")
    command.flag("--url BASE", "the model's address, ending in /v1")
    command.flag("--judge SPEC", "also measure how often the model agrees with this judge")
    command.flag("--judge-url BASE", "the judge's address, ending in /v1")
    command.flag("--samples N", "also sample N replies to each problem, for pass@k", type=positive(int), default=0)
    command.flag("--max-tokens N", "the longest reply (default: 96)", type=positive(int))
    command.flag("--fields FIELD", "also ask for confidence or reason", nargs="*", choices=("confidence", "reason"))
    command.flag("--include-trained", "also score the problems that the model was trained on")
    command.flag("--out FILE", "keep the scores and every reply here, for grpo compare")
    command.flag("--wrong FILE", "write the problems that the model gets wrong to this CSV file")
    command.flag("--label COL", "for free text: the column with the true reply")
    command.share(CACHE, SET_JUDGE, *GUIDANCE, *FREE_TEXT, JSON)

    command = add("compare", "say whether one evaluation beats another")
    command.flag("base BASE", "a file from grpo eval --out, a run's eval-before.json, or a run", type=Path)
    command.flag("new NEW", "the same: seeds of one training, or several trainings to rank", type=Path, nargs="+")
    command.flag("--gain POINTS", "say how many problems would show a gain this large", type=positive(float), default=5)
    command.flag("--judge SPEC", "for free text: chooses between each pair of replies")
    command.flag("--compare QUESTION", "what that judge chooses by (default: which reply is best)")
    command.share(*CONNECTION, JSON)

    add("report", "write a run's report.html").share(RUN)

    command = add("export", "write a run's model as a folder for transformers and Ollama")
    command.flag("--out DIR", "the folder to write", required=True)
    command.flag("--improving", "export each checkpoint that beat the last such one on the development set")
    command.flag("--trust-remote-code", "run the Python code that comes with the model")
    command.share(RUN, FORCE)


def _deploy(add: Callable[[str, str], Parser]) -> None:
    command = add("predict", "label a table with a student; run it again to resume")
    command.flag("model MODEL", "a run's folder, or an export")
    command.flag("table TABLE", "the table to label")
    command.flag("--out FILE", "the table to write: .csv, .tsv, .jsonl, .xlsx or .parquet", required=True)
    command.flag("--prompt TEMPLATE", "for free text: makes each row's prompt (default: as in training)")
    command.flag("--probabilities", "add a column with the probability of each option")
    command.share(ENCODING, FORCE, *STUDENT)

    command = add("serve", "answer over HTTP, to OpenAI's and TypeSafe's clients")
    command.flag("model MODEL", "a run's folder, an export, local:MODEL, or mock")
    command.flag("--host HOST", "any but a loopback address needs a key in GRPO_API_KEY", default="127.0.0.1")
    command.flag("--port N", "0 picks a free port", type=int, default=8000)
    command.share(*STUDENT)


def _problems(add: Callable[[str, str], Parser]) -> None:
    command = add("import", "turn a table into problems")
    command.flag("table TABLE", "the table to read")
    command.share(*TABLE, OUT, SEED, FORCE)
    command.flag("--wrong-options N", "offer only the right option and N random others", type=positive(int))
    command.flag("--task NAME", "a name to record with each problem")

    command = add("generate", "have a hosted model write problems; run it again to add more")
    command.flag("--task TEXT", "what the student should learn, in your own words")
    command.flag("--count N", "how many problems of this task the file should hold", type=positive(int), default=300)
    command.flag("--kinds KIND", "any of choice, decision and score (default: all three)", nargs="+", choices=KINDS)
    command.flag("--model MODEL", "the model that writes them", default="deepseek/deepseek-v4.1-flash")
    command.flag("--url BASE", "an OpenAI-compatible address, ending in /v1 (default: OpenRouter's)")
    command.flag("--max-cost USD", "the most that may ever be spent on this file", type=positive(float))
    command.flag("--set KEY=VALUE", "change a setting of [generate], as in concurrency=2; may repeat", **REPEATS)
    command.share(*QUESTION, OUT, SEED)

    command = add("check", "validate files of problems, and count their labels")
    command.flag("files FILE", "one or more files of problems", nargs="+")
    command.share(PROMPT)

    command = add("split", "split NAME.jsonl into NAME.train.jsonl and NAME.test.jsonl")
    command.flag("--test-size N", "a share of the problems, or a count", type=positive(float), default=0.2)
    command.flag("--out DIR", "the folder for the two files (default: that of FILE)")
    command.share(PROBLEMS, SEED, PROMPT, FORCE)

    command = add("decontaminate", "remove the problems that are also in a held-out set")
    command.flag("--against FILE", "the files of held-out problems", nargs="+", required=True)
    command.share(PROBLEMS, OUT, PROMPT, FORCE)

    command = add("plant", "pair each problem with a copy whose text hides an instruction, which must not be obeyed")
    command.flag("--wordings SET", "train or test; the two share no phrase", choices=("train", "test"), required=True)
    command.share(PROBLEMS, OUT, SEED, PROMPT, FORCE)

    samples = flag("--samples N", "replies to each prompt (default: train.num_generations)", type=positive(int))
    command = add("select", "keep the prompts that a model solves sometimes, and not always")
    command.flag("--low SHARE", "drop a prompt that is solved less often than this", default=0.2)
    command.flag("--high SHARE", "drop a prompt that is solved more often than this", default=0.8)
    command.share(RECIPE, OUT, samples, TASK, SET, FORCE)

    command = add("pairs", "make pairs for DPO of a model's better and worse replies")
    command.share(RECIPE, OUT, samples, TASK, SET, FORCE)

    command = add("export", "write a task as an environment for the package verifiers")
    command.flag("--out DIR", "the folder to write, which also names the package", required=True)
    command.share(RECIPE, TASK, SET, FORCE)


def _judge(add: Callable[[str, str], Parser]) -> None:
    judge = flag("--judge SPEC", SPECS, required=True)
    add("ask", "print a judge's answer to each problem, as JSON Lines").share(PROBLEMS, judge, *CONNECTION)

    command = add("certify", "measure how often a judge is right, against labels")
    command.flag("file FILE", 'labelled problems; or without --judge, rows of "label" and "verdict"')
    command.flag("--judge SPEC", SPECS)
    command.flag("--bar SHARE", "how often the judge must be right about each true answer", default=0.8)
    command.flag("--tolerance N", "the levels by which a score may miss (default: 0)", type=int, default=0)
    command.flag("--out FILE", "write the certificate here, for the setting judge.certificate")
    command.share(*CONNECTION, JSON)

    command = add("audit", "have a judge look over the replies that a verifier rejected in a run")
    command.flag("--verifier NAME", "the verifier's name in that run", required=True)
    command.flag("--sample N", "how many replies to ask about", type=positive(int), default=50)
    command.share(RUN, judge, *CONNECTION, JSON)

    command = add("correct", "correct a rate that a judge measured, for that judge's errors")
    command.flag("certificate FILE", "the judge's certificate, from grpo judge certify --out")
    command.flag("--passed N", "how many replies the judge passed, or preferred", type=int, required=True)
    command.flag("--of N", "how many it was shown", type=positive(int), required=True)
    command.share(JSON)


def _modal(command: Parser) -> None:
    command.flag("recipe RECIPE_OR_TOML", "the name of a bundled recipe, or a settings file, to train", nargs="?")
    command.flag("--gpu GPU", "the kind of GPU, with a count as in H100:2 for several", default="H100")
    command.flag("--hours HOURS", "the time limit, up to 24", type=float, default=2)
    command.flag("--name NAME", "the run's name (default: that of the recipe or file)")
    command.flag("--detach", "return once the run is submitted, and leave it running")
    command.flag("--dry-run", "check and print the job, which needs no account")
    command.share(SET)
    command.flag("--list", "instead of training, list the runs on Modal")
    command.flag("--follow NAME", "instead of training, print a run's output until it ends")
    command.flag("--fetch NAME", "instead of training, copy a run's folder here, without its checkpoints")
    command.flag("--out DIR", "where --fetch puts it (default: runs/NAME)")


def version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # As typed-grpo itself on Modal, where it is mounted
        return "(not installed)"
