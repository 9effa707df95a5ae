"""Recipes: short YAML files that name one choice per stage."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from medswarm.errors import ConfigError, format_suggestion
from medswarm.experiment.config.run_config import SETTINGS, Config, convert_setting, flatten
from medswarm.experiment.config.setting_values import parse_yaml

_PACKAGE = Path(__file__).parents[2]
# A wheel has the recipes inside the package, and a checkout has them next to src/.
_ROOT = _PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parents[1]


def list_recipes() -> dict[str, str]:
    """Return the description of each built-in recipe, which is its first line, by name."""
    return {
        path.stem: path.read_text(encoding="utf-8").splitlines()[0].removeprefix("# ")
        for path in sorted(_ROOT.glob("configs/*.yaml"))
    }


def _suggest_recipe(name: str) -> str:
    return (
        format_suggestion(name.lower(), list_recipes())
        or f" The recipes are {', '.join(list_recipes())}."
    )


def _is_run_config(settings: Mapping[str, Any]) -> bool:
    """Whether these settings are a run's config.yaml, which lists every setting."""
    return len(settings) > len(SETTINGS) / 2


def _is_path_list(name: str, value: Any) -> bool:
    return name == "data.path" and isinstance(value, list)


def include_path_list(recipe: str | Path | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Add the `data.path` of a recipe file to `overrides`, if it is a list to be materialised."""
    settings = read_settings(find_recipe_file(recipe)) if recipe else {}
    return {**{k: v for k, v in settings.items() if _is_path_list(k, v)}, **overrides}


def find_recipe_file(recipe: str | Path) -> Path:
    """Return the YAML file of a built-in recipe's name or of a path."""
    if recipe in list_recipes():
        return _ROOT / "configs" / f"{recipe}.yaml"
    if not Path(recipe).is_file():
        hint = _suggest_recipe(str(recipe))
        raise ConfigError(f"'{recipe}' is neither a recipe nor a YAML file.{hint}")
    return Path(recipe)


def read_settings(path: Path, from_scratch: bool = False) -> dict[str, Any]:
    """Return the validated settings of a YAML file, by dotted name.

    Its section `from_scratch` overrides the others if `from_scratch` is true, and is else ignored.
    """
    content = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(content, dict):
        raise ConfigError(f"{path} holds no settings: it needs lines such as 'seed: 0'.")
    if _is_run_config(flatten(content)):
        from medswarm.experiment.migrations.format_2 import migrate_recipe_settings

        content = migrate_recipe_settings(flatten(content))
    if not isinstance(scratch_settings := content.pop("from_scratch", {}), dict):
        raise ConfigError(f"{path}: from_scratch needs settings, such as 'train.lr: 0.004'.")
    try:
        settings, replacements = (
            {
                name: value if _is_path_list(name, value) else convert_setting(name, value)
                for name, value in flatten(section).items()
            }
            for section in (content, scratch_settings)
        )
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from error
    return settings | replacements if from_scratch else settings


def resolve_recipe_settings(recipe: str | Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of `recipe` with `overrides` applied. A file extends its `recipe`."""
    settings = _merge_settings(recipe, overrides, from_scratch=False)
    if convert_setting("model.pretrained", settings.get("model.pretrained", True)) is False:
        return _merge_settings(recipe, overrides, from_scratch=True)
    return settings


def _merge_settings(
    recipe: str | Path, overrides: Mapping[str, Any], from_scratch: bool
) -> dict[str, Any]:
    settings = read_settings(find_recipe_file(recipe), from_scratch)
    base = settings.get("recipe")
    if base in list_recipes():
        settings = apply_overrides(read_settings(find_recipe_file(base), from_scratch), settings)
    elif base and not _is_run_config(settings):  # whose `recipe` is only a label
        raise ConfigError(f"{recipe}: '{base}' is not a built-in recipe.{_suggest_recipe(base)}")
    return apply_overrides(settings | {"recipe": base or Path(recipe).stem}, flatten(overrides))


def read_file_overrides(recipe: str | Path) -> dict[str, Any]:
    """Return the settings of a user's file, or {} for a built-in recipe or a run's config.yaml."""
    settings = {} if recipe in list_recipes() else read_settings(Path(recipe))
    return {} if _is_run_config(settings) else settings


def is_run_recipe(recipe: str | Path) -> bool:
    """Whether `recipe` is a run's config.yaml."""
    return recipe not in list_recipes() and _is_run_config(read_settings(Path(recipe)))


def apply_overrides(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply `overrides` to `base`, and remove the overridden settings from `search.space`."""
    space = {k: v for k, v in base.get("search.space", {}).items() if k not in overrides}
    return {**base, **({"search.space": space} if "search.space" in base else {}), **overrides}


def load_recipe(recipe: str | Path, overrides: Mapping[str, Any] | None = None) -> Config:
    return Config().with_overrides(resolve_recipe_settings(recipe, overrides or {}))
