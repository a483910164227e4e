"""The built-in conversations, and the judges of an answer."""

import re
from typing import Any, NamedTuple

from toolcall_proxy.core.client_json import Json
from toolcall_proxy.formats.definition import Format, lead

Call = tuple[str, Any]  # A tool's name, and the decoded arguments.

SYSTEM = "Use the tools when the user's request needs them. Think briefly, and answer briefly."
_SHORTEST_MARKER = 4  # A shorter marker, such as a bracket, also occurs in prose.
_STRING = {"type": "string"}


def tool(name: str, description: str, /, **properties: Json) -> Json:
    """Describe a tool whose parameters are all required."""
    parameters = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


class Question(NamedTuple):
    """A request that has one right answer."""

    name: str
    text: str
    tool: Json
    wanted: list[Call]


_AWKWARD = 'if a < b: print("Zoë", r"C:\\dir")'
QUESTIONS = (
    Question(
        "awkward strings",
        f"Save a note with exactly this text, without the backticks: `{_AWKWARD}`",
        tool("save_note", "Save a note.", text=_STRING),
        [("save_note", {"text": _AWKWARD})],
    ),
    Question(
        "types",
        "Send a parcel to the postcode 10115. It weighs 2.5 kg, is not fragile, and holds the items 7 and 12.",
        tool(
            "send_parcel",
            "Send a parcel.",
            postcode=_STRING,
            kg={"type": "number"},
            fragile={"type": "boolean"},
            items={"type": "array", "items": {"type": "integer"}},
        ),
        [("send_parcel", {"postcode": "10115", "kg": 2.5, "fragile": False, "items": [7, 12]})],
    ),
    Question(
        "parallel calls",
        "Get the weather in Oslo and in Lima. Make both calls at once.",
        tool("get_weather", "Get the current weather in one city.", city=_STRING),
        [("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "Lima"})],
    ),
)


def _log(first_hour: int, ending: str) -> str:
    lines = (
        f"At {hour} o'clock the night crew walked through the station, and found that all of the pumps were running."
        for hour in range(first_hour, first_hour + 12)
    )
    return "\n".join([*lines, ending])


# The tool loop. Its results are far shorter than a coding agent's, so that a slow engine reads them in a minute.
LOOP_QUESTION = "Read monday.log. If it names another file, read that too. Then tell me which pump failed."
LOOP_FILES = {
    "monday.log": _log(1, "The log goes on in tuesday.log. Read that file next."),
    "tuesday.log": _log(2, "Then the east pump failed. This is the end of the log."),
}
LOOP_ANSWER = "The east pump failed."
SECOND_QUESTION = "Thank you. Who walked through the station?"


def loop_opening(mark: str) -> tuple[list[Json], list[Json]]:
    """Return the loop's first messages and its tools. `mark` keeps the engine from using another loop's cache.

    Some templates begin with the tools and some with the system message, so both hold the mark.
    """
    messages = [{"role": "system", "content": f"Session {mark}. {SYSTEM}"}, {"role": "user", "content": LOOP_QUESTION}]
    return messages, [tool("read_file", f"Return the text of any file. Version {mark}.", path=_STRING)]


def same_calls(calls: list[Call], others: list[Call]) -> bool:
    """Whether both lists hold the same calls, in any order."""
    left, right = ([(name, _typed(arguments)) for name, arguments in side] for side in (calls, others))
    return len(left) == len(right) and all(left.count(call) == right.count(call) for call in left)


def _typed(value: Any) -> Any:
    """Python takes False for 0, which JSON does not."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    return [*map(_typed, value)] if isinstance(value, list) else (isinstance(value, bool), value)


def has_markup(text: str, format: Format, tools: list[Json]) -> bool:
    """Whether the text holds one of the format's markers, or a call to one of the tools in JSON or Python."""
    names = "|".join(re.escape(offered["function"]["name"]) for offered in tools)
    if re.search(rf'"name"\s*:\s*"({names})"|\b({names})\(\w+=', text):
        return True
    return any(len(start) >= _SHORTEST_MARKER and start in text for start in map(lead, format.markers()))
