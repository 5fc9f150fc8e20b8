"""Collects file system events, which only speed up polling: network shares send none, and a busy kernel drops them."""

import contextlib
from collections import deque
from pathlib import Path
from typing import override

from watchdog import events
from watchdog.observers import Observer

_MAX_QUEUED_EVENTS = 1000
_WATCHED_EVENT_TYPES = [
    events.FileCreatedEvent,
    events.FileModifiedEvent,
    events.FileMovedEvent,
    events.DirCreatedEvent,
]


class FilesystemEventQueue(events.FileSystemEventHandler):
    """Watches `directories` recursively in a background thread, and remembers the paths that changed."""

    def __init__(self, directories: list[Path]) -> None:
        self._event_paths: deque[str | bytes] = deque(maxlen=_MAX_QUEUED_EVENTS)
        self._observer = Observer()
        with contextlib.suppress(OSError):  # such as the kernel's limit on inotify watches
            for directory in directories:
                self._observer.schedule(self, str(directory), recursive=True, event_filter=_WATCHED_EVENT_TYPES)
            self._observer.start()

    @override
    def on_any_event(self, event: events.FileSystemEvent) -> None:
        self._event_paths.append(event.dest_path or event.src_path)

    def pop_changed_directories(self) -> set[Path]:
        """Return the directories in which something changed since the last call."""
        # The observer's thread may append meanwhile, so the queue is not iterated over.
        event_count = len(self._event_paths)
        return {Path(str(self._event_paths.popleft())).parent for _ in range(event_count)}

    def close(self) -> None:
        """Stop the background thread."""
        self._observer.stop()
