"""The message that starts a remote source's session. All later ones are in `meltline.pipeline.messages`.

A remote source reads the input on the instrument's computer, and sends it to the daemon that records it.
"""

from dataclasses import dataclass
from typing import Self, override

from meltline.processes.process_config import ProcessConfig
from meltline_core.io.message_codec import Message, TypedMessage


@dataclass(frozen=True)
class RemoteConfig(TypedMessage, kind="plan"):
    """The daemon's first message to a source that has connected."""

    config: ProcessConfig

    @override
    def to_message(self) -> Message:
        return Message(self.kind, self.config.model_dump(mode="json", exclude_unset=True))

    @classmethod
    @override
    def from_message(cls, message: Message) -> Self:
        return cls(ProcessConfig.model_validate(message.fields))
