"""Tools that live in memory, the tasks for them, and a judge for calls and results. The tasks are model-written."""

import copy
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import jsonschema

from toolcall_proxy.comparison.conversations import tool

Json = dict[str, Any]
Verdict = Literal["right", "wrong", "invalid"]

SYSTEM = "Use the tools for the user's request, with one call in each step. Finish with one short sentence."
_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
_STATE = {"type": "string", "enum": ["new", "packed", "shipped", "cancelled"]}
_SHIPPING = {"type": "string", "enum": ["standard", "express"]}


KITS = {
    "files": [
        tool("open_file", "Return the text of a file.", name=_TEXT),
        tool("save_file", "Write a file, replacing any text that it has.", name=_TEXT, text=_TEXT),
        tool("replace_text", "Replace one passage of a file.", name=_TEXT, before=_TEXT, after=_TEXT),
    ],
    "orders": [
        tool("get_order", "Return an order.", number=_NUMBER),
        tool("place_order", "Place a new order.", item=_TEXT, quantity=_NUMBER, shipping=_SHIPPING),
        tool("set_order_state", "Change the state of an order.", number=_NUMBER, state=_STATE),
    ],
}


@dataclass(frozen=True)
class Task:
    """`start` and `end` hold files by their names and orders by their numbers. What `end` leaves out must not change."""

    id: str
    prompt: str
    kit: str
    start: Json = field(default_factory=dict)
    end: Json = field(default_factory=dict)
    answer: str = ""  # a pattern for the last message

    @property
    def tools(self) -> list[Json]:
        return KITS[self.kit]

    @property
    def messages(self) -> list[Json]:
        return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": self.prompt}]


def read_tasks() -> list[Task]:
    return [Task(**one) for one in json.loads(Path(__file__).with_name("tasks.json").read_text(encoding="utf-8"))]


class Refused(Exception):
    pass


class World:
    def __init__(self, task: Task) -> None:
        self._task, self._items = task, copy.deepcopy(task.start)

    def run(self, name: str, arguments: str) -> tuple[Verdict, str]:
        """A valid call is wrong if its tool refuses it, or if it changes something to other than its wanted end."""
        schemas = {one["function"]["name"]: one["function"]["parameters"] for one in self._task.tools}
        if name not in schemas:
            return "invalid", f"Error: no tool is named {name}."
        try:
            jsonschema.validate(values := json.loads(arguments), schemas[name])
        except (ValueError, jsonschema.ValidationError) as error:
            return "invalid", f"Error: {getattr(error, 'message', 'the arguments are not JSON')}."
        before = copy.deepcopy(self._items)
        try:
            result = getattr(self, f"_{name}")(**values)
        except Refused as refusal:
            return "wrong", f"Error: {refusal}."
        changed = (key for key, item in self._items.items() if item != before.get(key))
        return "right" if all(map(self._is_as_wanted, changed)) else "wrong", result

    def is_solved(self, answer: str) -> bool:
        done = all(map(self._is_as_wanted, self._items | self._task.end))
        return done and bool(re.search(self._task.answer, answer, re.IGNORECASE))

    def _is_as_wanted(self, key: str) -> bool:
        item, wanted = self._items.get(key), (self._task.start | self._task.end).get(key)
        return _comparable(key, item) == _comparable(key, wanted)

    def _find(self, key: object) -> Any:
        if str(key) not in self._items:
            raise Refused(f"{key} does not exist")
        return self._items[str(key)]

    def _open_file(self, name: str) -> str:
        return self._find(name)

    def _save_file(self, name: str, text: str) -> str:
        self._items[name] = text
        return f"Saved {name}."

    def _replace_text(self, name: str, before: str, after: str) -> str:
        if not before or self._find(name).count(before) != 1:
            raise Refused(f"that passage must stand in {name} exactly once")
        return self._save_file(name, self._items[name].replace(before, after))

    def _get_order(self, number: int) -> str:
        return json.dumps(self._find(number))

    def _place_order(self, item: str, quantity: int, shipping: str) -> str:
        number = str(len(self._items) + 1)
        self._items[number] = {"item": item.lower(), "quantity": quantity, "shipping": shipping, "state": "new"}
        return f"Placed order {number}."

    def _set_order_state(self, number: int, state: str) -> str:
        self._find(number)["state"] = state
        return f"Order {number} is now {state}."


def _comparable(key: str, item: Any) -> Any:
    """The whitespace at a file's ends does not count, nor does the layout of a JSON file."""
    if not isinstance(item, str):
        return item
    try:
        return json.loads(item) if key.endswith(".json") else item.strip()
    except ValueError:
        return item
