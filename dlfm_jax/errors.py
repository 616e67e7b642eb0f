"""The exception for invalid user input, and the formatting of that input in messages."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


class DlfmError(ValueError):
    """Raised for invalid data, configs and files."""


def format_suggestion(word: str, candidates: Iterable[str]) -> str:
    """Suggest a correction for a misspelled name.

    Args:
        word: The name that the user wrote.
        candidates: The valid names.

    Returns:
        A sentence with a leading space that names the closest candidate, or an empty string if none is close.
    """
    matches = get_close_matches(word, list(candidates), n=1)
    return f" Did you mean '{matches[0]}'?" if matches else ""


def escape_control_characters(text: str) -> str:
    """Escape untrusted text, so that a terminal does not interpret it.

    Args:
        text: Text that may contain names or values from a user's file.

    Returns:
        `text` with each control character, other than a tab or a newline, replaced by its Python escape sequence.
    """
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
