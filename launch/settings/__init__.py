"""A run's settings: `schema` has their tables, and `load` reads them from a file or one of these recipes."""

from pathlib import Path

from grpo.errors import SetupError
from problems.record import suggestion

RECIPES = Path(__file__).parent.parent / "recipes"


def recipe_names() -> list[str]:
    return [*sorted(path.stem for path in RECIPES.glob("*.toml")), "sampled/quickstart"]


def is_recipe(source: str) -> bool:
    return source in recipe_names() and not Path(source).is_file()


def settings_file(source: str) -> Path:
    path = RECIPES / f"{source}.toml" if is_recipe(source) else Path(source)
    if not path.is_file():
        hint = suggestion(source, recipe_names()) or f" The recipes: {', '.join(recipe_names())}."
        raise SetupError(f"{source!r} is neither a recipe nor a file.{hint}")
    return path
