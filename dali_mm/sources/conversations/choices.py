"""Writes the choices of a multiple-choice row into its question, and its answer as the choice's letter."""

from string import ascii_uppercase
from typing import Any

from dali_mm.errors import DataError, RecipeError
from dali_mm.sources.rows.fields import field, text_of
from dali_mm.sources.rows.keys import is_empty

_KEYS = ("choices", "options", "candidates")
_OWN_WAY = "write the question and the answer with a `transform`"


def take_choices(row: dict[str, Any]) -> dict[str, str]:
    """Removes the row's choices, and returns them by their letters."""
    key = next((key for key in _KEYS if not is_empty(row.get(key))), None)
    if key is None:
        if "A" not in row or "B" not in row:
            return {}
        listed = {letter: row.pop(letter) for letter in ascii_uppercase if not is_empty(row.get(letter))}
    else:
        value = row[key] if isinstance(row[key], dict) else field(row, key, list)
        del row[key]
        if isinstance(value, dict) and value.keys() == {"label", "text"}:  # As in ARC
            value = dict(zip(field(value, "label", list), field(value, "text", list), strict=False))
        if len(value) > len(ascii_uppercase):
            raise DataError(f"{key!r} has more choices than there are letters")
        listed = value if isinstance(value, dict) else dict(zip(ascii_uppercase, value, strict=False))
    return {str(letter): text_of(text, "a choice") for letter, text in listed.items() if text is not None}


def with_choices(question: Any, choices: dict[str, str]) -> Any:
    """Returns the question with a line for each choice, unless it lists them already."""
    lines = [
        text
        if text.lstrip("(").startswith((f"{letter}.", f"{letter})", f"{letter}:"))
        else f"{letter}. {text}"
        for letter, text in choices.items()
    ]
    if isinstance(question, str):
        listings = [(f"{letter}{mark} {text}" for mark in ".):") for letter, text in choices.items()]
        if all(
            line in question or any(form in question for form in forms)
            for line, forms in zip(lines, listings, strict=True)
        ):
            return question
        return "\n".join([question, *lines] if question else lines)
    return [*(question if isinstance(question, list) else [question]), "\n" + "\n".join(lines)]


def chosen_letter(answer: Any, choices: dict[str, str]) -> Any:
    """Returns the letter for an answer that counts the choices from 0, and any other answer unchanged."""
    if isinstance(answer, bool) or not (
        isinstance(answer, int) or (isinstance(answer, str) and answer.isdecimal())
    ):
        return answer
    if isinstance(answer, str) and answer in (*choices, *choices.values()):
        return answer
    if 0 <= int(answer) < len(choices):
        return list(choices)[int(answer)]
    if str(answer) in choices.values():
        return answer
    raise RecipeError(
        f"the answer {answer!r:.20} does not count a row's {len(choices)} choices from 0; {_OWN_WAY}"
    )
