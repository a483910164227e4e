"""Arguments that were written as a string which cannot be decoded."""

import re
from collections.abc import Collection

_SPACE = r"(?:\s|\\[nrt])*"
_PLAIN = r'[^"\\\x00-\x1f]*'  # a string with no escape in it
_MEMBER = re.compile(rf'{_SPACE}[{{,]{_SPACE}\\"(?P<key>{_PLAIN})\\"{_SPACE}:(?:{_SPACE}\\"(?P<value>{_PLAIN})\\")?')


def copied_beginning(written: str, keys: Collection[str], prompt: str) -> str:
    """The object's first members, if the model copied their values from the prompt, and the key after them.

    Such a value, a path for one, is seldom wrong. Others are wrong so often here that it pays to write them again.
    """
    copied: dict[str, str] = {}
    member = _MEMBER.match(written)
    while member and member["value"] and member["value"] in prompt:
        following = _MEMBER.match(written, member.end())  # Without one, the value may have ended at a stray quote.
        if not following or following["key"] not in keys or following["key"] in (*copied, member["key"]):
            break
        copied[member["key"]], member = member["value"], following
    if not (copied and member):
        return ""
    return "{" + "".join(f'"{key}": "{value}", ' for key, value in copied.items()) + f'"{member["key"]}":'
