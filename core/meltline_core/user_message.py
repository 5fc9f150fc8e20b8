"""Text for users that refers to settings without fixing how an interface spells them.

Library code writes `t"the pixel size is unknown; give {Setting('um_per_px')}"`. Python and the web page show the
setting's name, and the command line shows its flag.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from string.templatelib import Template, convert
from typing import Self


@dataclass(frozen=True)
class Setting:
    """A reference to a settings key or a keyword argument, optionally with the value to give it."""

    name: str
    value: str | bool | None = None

    def __str__(self) -> str:
        if self.value is None:
            return self.name
        return f"{self.name}={self.value!r}"


class CommandOption(Setting):
    """A setting that every interface spells as a flag.

    Use it inside a quoted command line, and in a note that a run file stores, since stored text has one spelling.
    """

    def __str__(self) -> str:
        flag = "--" + self.name.replace("_", "-")
        if self.value is None:
            return flag
        return f"{flag} {self.value}"


type MessagePart = str | Setting


class UserMessage(str):
    """A string that remembers which of its parts are `Setting` references.

    Interpolating it into a t-string keeps the references. An f-string, `+` and JSON reduce it to plain text.
    """

    parts: tuple[MessagePart, ...]

    def __new__(cls, content: str | Template) -> Self:
        """Build the message from plain text or a t-string."""
        return cls.from_parts(_iter_parts(content))

    @classmethod
    def from_parts(cls, parts: Iterable[MessagePart]) -> Self:
        """Concatenate plain strings and settings into a message."""
        parts = tuple(parts)
        message = str.__new__(cls, "".join(map(str, parts)))
        message.parts = parts
        return message

    @property
    def settings(self) -> tuple[str, ...]:
        """The names of the settings that the message refers to, in order and without duplicates."""
        return tuple(dict.fromkeys(part.name for part in self.parts if isinstance(part, Setting)))

    def render(self, format_setting: Callable[[Setting], str]) -> str:
        """Return the text with each setting spelled by `format_setting`."""
        return "".join(format_setting(part) if isinstance(part, Setting) else part for part in self.parts)


def join_messages(separator: str, messages: Iterable[str | Template | Setting]) -> UserMessage:
    """Join `messages` as `str.join` does, keeping their setting references."""
    parts: list[MessagePart] = []
    for index, message in enumerate(messages):
        if index > 0:
            parts.append(separator)
        parts.extend(_iter_parts(message))
    return UserMessage.from_parts(parts)


def _iter_parts(content: object) -> Iterator[MessagePart]:
    if isinstance(content, Setting):
        yield content
    elif isinstance(content, UserMessage):
        yield from content.parts
    elif isinstance(content, Exception) and len(content.args) == 1 and isinstance(content.args[0], UserMessage):
        yield from content.args[0].parts
    elif isinstance(content, Template):
        for item in content:
            if isinstance(item, str):
                yield item
            elif item.conversion or item.format_spec:
                yield format(convert(item.value, item.conversion), item.format_spec)
            else:
                yield from _iter_parts(item.value)
    else:
        yield str(content)
