"""The bundled recipes, and finding the file that a name stands for."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from grpo.errors import SetupError
from grpo.run.files import read_json
from problems.record import suggestion

RECIPES = Path(__file__).parent.parent / "recipes"
# Overrides that mean something only where replies are sampled
_FOR_SAMPLING = re.compile(
    r"(tasks\.[^.]+\.)?(reward\.(exploration|confidence|reason|malformed_penalty)|problems\.(answers|pairs)|train\."
    r"(num_generations|top_k|top_p|max_redraws|scale_rewards|loss_type|importance_sampling_level|kl_max|sft_\w+|mask_\w+))"
)


def recipe_names() -> list[str]:
    paths = [path for folder in (".", "sampled", "released") for path in sorted((RECIPES / folder).glob("*.toml"))]
    return [path.relative_to(RECIPES).with_suffix("").as_posix() for path in paths]


def is_recipe(source: str) -> bool:
    return source in recipe_names() and not Path(source).is_file()


def settings_file(source: str) -> Path:
    path = RECIPES / f"{source}.toml" if is_recipe(source) else Path(source)
    if not path.is_file():
        hint = suggestion(source, recipe_names()) or f" The recipes: {', '.join(recipe_names())}."
        raise SetupError(f"{source!r} is neither a recipe nor a file.{hint}")
    return path


def chosen_recipe(name: str, overrides: Mapping[str, Any], folder: Path) -> str:
    """Its twin, if the run in `folder` was begun by that, or if an override needs the twin's sampling."""
    twin = next((own for own in (f"sampled/{name}", f"released/{name}") if own in recipe_names()), None)
    if not twin:
        return name
    if (folder / "metrics.jsonl").is_file() and (folder / "config.json").is_file():
        # A run that names no recipe dates from when the twin was the only one.
        return twin if read_json(folder / "config.json", 1).get("recipe", twin) == twin else name
    if twin.startswith("released/"):
        return name
    for key, value in overrides.items():
        # mopd samples already, in the stage that these would change.
        needs_sampling = _FOR_SAMPLING.fullmatch(key) or (key.endswith("train.objective") and value != "exact")
        if needs_sampling and name != "mopd":
            return twin
    return name
