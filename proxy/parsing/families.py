"""The built-in formats, looked up by the tag that their calls begin with. A model may slip into any of them."""

import functools

from proxy.formats.catalogue import Catalogue
from proxy.formats.schema import ABSENT, Format, lead
from proxy.parsing.markers import Hit, Next, with_any_bars

_EVIDENCE = ("fixtures", "template", "example")


class Families:
    def __init__(self) -> None:
        # Where two formats read one text differently, the one that was checked against real output wins.
        formats = sorted(Catalogue().tool_formats, key=lambda format: _EVIDENCE.index(format.checked))
        self._formats = [(format, _tags(format)) for format in formats]
        self.tags = sorted({tag for _, tags in self._formats for tag in tags}, key=lambda tag: (-len(tag), tag))
        self.opener = Next(**{f"tag{index}": [with_any_bars(tag)] for index, tag in enumerate(self.tags)})

    def beginning_with(self, opener: Hit) -> list[Format]:
        tag = self.tags[int(str(opener.lastgroup).removeprefix("tag"))]
        return [format for format, tags in self._formats if tag.startswith(tags)]


families = functools.cache(Families)


def _tags(format: Format) -> tuple[str, ...]:
    """Openers that are ordinary words or brackets are left out, since other text begins with them too."""
    openers = (marker for pair in (format.group or ABSENT, *format.call) for marker in pair.open)
    return tuple(tag for tag in map(lead, openers) if tag.startswith(("<", "[", "]")))
