"""The keys of a recipe, their validation, and recipe files."""
