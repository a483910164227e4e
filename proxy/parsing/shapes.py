"""What the tools' schemas say of each place in the arguments."""

from collections.abc import Collection, Iterable, Mapping

from proxy.core.schemas import TYPES, Budget, Schema, TooComplex, alternatives, constants_of, properties_of, types_of
from proxy.parsing.values import Expected

# For a whole turn, since parsing runs on the event loop. Each place is worked out once, however often it is written.
_WORK_A_TURN = 300_000


_ONLY = {type: Expected(frozenset({type})) for type in TYPES}
_UNDESCRIBED = Expected(frozenset({"string", "array", "object"}))


class Shapes(dict[str, "Shape"]):
    """The shape of each tool's arguments, by its name. A tool that was not offered has no description."""

    def __init__(self, tools: Mapping[str, Schema]) -> None:
        self._tools = tools
        self._budget = Budget(_WORK_A_TURN)

    def __missing__(self, name: str) -> "Shape":
        schema = self._tools.get(name, {})
        self[name] = shape = Shape([schema], schema, self._budget)
        return shape


class Shape:
    """One place in the arguments. Where its schema costs more than is left of the budget, it is undescribed."""

    __slots__ = ("_budget", "_declared", "_inner", "_plain", "_root", "expected")

    def __init__(self, schemas: list[object], root: Schema, budget: Budget) -> None:
        self._root, self._budget = root, budget
        self._inner: dict[str | tuple[str], Shape] = {}
        only = schemas[0] if len(schemas) == 1 else None
        if isinstance(only, dict) and only.get("type") in TYPES and _has_only_a_type(only):  # the usual parameter
            self._plain, self.expected, self._declared = [only], _ONLY[only["type"]], properties_of(only)
            return
        try:
            self._plain = [plain for schema in schemas for plain in alternatives(schema, root, budget)]
            self.expected = _expected(self._plain, budget)
            self._declared = _declared(self._plain, budget)
        except TooComplex:
            self._plain, self.expected, self._declared = [], _UNDESCRIBED, {}

    def member(self, key: str) -> "Shape":
        if key not in self._declared:
            return self._under("additionalProperties")
        if key not in self._inner:
            self._inner[key] = Shape([self._declared[key]], self._root, self._budget)
        return self._inner[key]

    def item(self) -> "Shape":
        return self._under("items")

    def declares(self, key: str) -> bool:
        return key in self._declared

    @property
    def keys(self) -> Collection[str]:
        return self._declared

    @property
    def lists_keys(self) -> bool:
        """Whether the schema says which keys there are, if only that there are none."""
        return bool(self._declared) or (len(self._plain) == 1 and "properties" in self._plain[0])

    def _under(self, keyword: str) -> "Shape":
        if (keyword,) not in self._inner:
            schemas = [plain[keyword] for plain in self._plain if keyword in plain]
            self._inner[keyword,] = Shape(schemas, self._root, self._budget)
        return self._inner[keyword,]


def _has_only_a_type(schema: Schema) -> bool:
    """Whether a schema's one `type` settles how its values are read."""
    keywords = (
        "$ref",
        "allOf",
        "anyOf",
        "oneOf",
        "nullable",
        *(() if schema["type"] == "string" else ("const", "enum")),
    )
    return schema.keys().isdisjoint(keywords)


def _expected(plains: list[Schema], budget: Budget) -> Expected:
    types, words = set[str](), set[str]()
    for plain in _distinct(plains, ("type", "enum", "const", "nullable", "properties", "items")):
        budget.spend_on(plain.get("type"), plain.get("enum"), each=8)
        types |= types_of(plain) or _UNDESCRIBED.types
        if "string" in types:
            words.update(word for word in constants_of(plain) or () if isinstance(word, str))
    return Expected(frozenset(types), frozenset(words)) if types else _UNDESCRIBED


def _declared(plains: list[Schema], budget: Budget) -> dict[str, object]:
    """Each key that some alternative declares, with a schema for all that they allow there."""
    found: dict[str, list[object]] = {}
    for properties in map(properties_of, _distinct(plains, ("properties",))):
        budget.spend_on(properties, each=8)
        for key, schema in properties.items():
            found.setdefault(key, []).append(schema)
    return {key: schemas[0] if len(schemas) == 1 else {"anyOf": schemas} for key, schemas in found.items()}


def _distinct(plains: list[Schema], keywords: tuple[str, ...]) -> Iterable[Schema]:
    """Many references to one definition count once."""
    return {tuple(id(plain.get(keyword, ...)) for keyword in keywords): plain for plain in plains}.values()
