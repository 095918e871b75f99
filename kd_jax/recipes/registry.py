"""Recipes by name: built-in, registered by the user, or referenced as `file.py:NAME`."""

import importlib

from kd_jax.errors import UserError, get_option
from kd_jax.plugins import load_object
from kd_jax.recipes.recipe import Recipe

# Each name identifies a module in `kd_jax.recipes` that defines `RECIPE`, and a built-in config.
BUILTIN_RECIPES = ("classifier", "data_free", "distill", "few_shot", "few_shot_segmentation", "router")
_custom_recipes: dict[str, Recipe] = {}


def register_recipe(recipe_name: str, recipe: Recipe) -> None:
    """Makes `recipe` available in this process as `config.recipe = name`.

    A config file may call this. Registering a custom name again replaces its recipe, since a config file is executed
    each time that it is loaded.

    Args:
        recipe_name: An identifier that is not the name of a built-in recipe.
        recipe: The function to run and its declared inputs.
    """
    if recipe_name in BUILTIN_RECIPES or not recipe_name.isidentifier():
        raise UserError(f"A recipe's name must be an identifier that no built-in recipe uses, got {recipe_name!r}.")
    _custom_recipes[recipe_name] = _validate_recipe(recipe, recipe_name)


def get_recipe(recipe_name: str) -> Recipe:
    """Returns the recipe for a value of `config.recipe`: a registered name, `module:NAME` or `file.py:NAME`."""
    if ":" in recipe_name:
        return _validate_recipe(load_object(recipe_name), recipe_name)
    recipe = get_option("recipe", recipe_name, dict.fromkeys(BUILTIN_RECIPES) | _custom_recipes)
    return recipe or importlib.import_module(f"kd_jax.recipes.{recipe_name}").RECIPE


def _validate_recipe(recipe: object, recipe_name: str) -> Recipe:
    if not isinstance(recipe, Recipe):
        raise UserError(f"The recipe {recipe_name} must be a kd_jax.recipes.Recipe, got {type(recipe).__name__}.")
    return recipe
