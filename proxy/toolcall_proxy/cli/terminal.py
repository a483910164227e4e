"""Printing to the terminal, shared by the commands."""

import json
import re


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, ensure_ascii=False))


def print_row(label: str, text: str, width: int = 12) -> None:
    """Print a labelled row. Control characters are escaped, so that a model's text cannot control the terminal."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda control: repr(control[0])[1:-1], text)
    print(label.ljust(width) + text.replace("\n", "\n" + " " * width))
