"""The SQLite journal of a melt line's control loop.

The loop drives the pumps and valves, and writes its readings, events and persistent state here. The recorder process
copies readings and events into the run file, and deletes them once that file is sealed (finished).
"""

import json
import sqlite3
import uuid
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from meltline_core.io.message_codec import Message
from meltline_results.melt_line.readings import LineEvent, LineHistory

_FILE_NAME = "line.logbook"
_FORMAT_VERSION = 1
_SCHEMA = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    CREATE TABLE IF NOT EXISTS channels (id INTEGER PRIMARY KEY, name TEXT UNIQUE NOT NULL);
    CREATE TABLE IF NOT EXISTS readings (id INTEGER PRIMARY KEY AUTOINCREMENT, channel INT, time_s REAL, value REAL);
    CREATE TABLE IF NOT EXISTS events (id INTEGER PRIMARY KEY AUTOINCREMENT, time_s REAL, kind TEXT, json TEXT);
    CREATE TABLE IF NOT EXISTS memory (key TEXT PRIMARY KEY, json TEXT);
"""
_LOCK_TIMEOUT_S = 2
_ROWS_PER_BLOCK = 50_000

Reading = tuple[str, float, float]
"""A channel name, a time in seconds, and a value."""


class DeviceJournal:
    """A connection to the journal in `directory`, which is created if it does not exist."""

    def __init__(self, directory: Path) -> None:
        self._database = sqlite3.connect(directory / _FILE_NAME, timeout=_LOCK_TIMEOUT_S)
        self._database.executescript(_SCHEMA)
        if self.get_state("id") is None:
            self.write_entries([], [], {"id": uuid.uuid4().hex, "format_version": _FORMAT_VERSION})

    def write_entries(self, readings: list[Reading], events: Iterable[LineEvent], state: Mapping[str, Any]) -> None:
        """Append `readings` and `events` and update `state` in one transaction, which is durable on return."""
        with self._database as database:
            channel_ids = self._register_channels(channel for channel, _, _ in readings)
            reading_rows = ((channel_ids[channel], time_s, value) for channel, time_s, value in readings)
            database.executemany("INSERT INTO readings VALUES (NULL, ?, ?, ?)", reading_rows)
            event_rows = ((event["time_s"], event["kind"], json.dumps(event)) for event in events)
            database.executemany("INSERT INTO events VALUES (NULL, ?, ?, ?)", event_rows)
            state_rows = ((key, json.dumps(value)) for key, value in state.items())
            database.executemany("REPLACE INTO memory VALUES (?, ?)", state_rows)

    def get_state(self, key: str, default: Any = None) -> Any:
        """Return the JSON value that is stored under `key`, or `default`."""
        row = self._database.execute("SELECT json FROM memory WHERE key = ?", (key,)).fetchone()
        return json.loads(row[0]) if row else default

    def read_entries_after(self, reading_id: int, event_id: int) -> Message | None:
        """Return the next block of readings and all later events as a message for the run file, or None if none."""
        reading_rows = self._database.execute(
            "SELECT * FROM readings WHERE id > ? ORDER BY id LIMIT ?", (reading_id, _ROWS_PER_BLOCK)
        ).fetchall()
        event_rows = self._database.execute(
            "SELECT id, json FROM events WHERE id > ? ORDER BY id", (event_id,)
        ).fetchall()
        if not (reading_rows or event_rows):
            return None
        fields = {
            "reading_id": reading_rows[-1][0] if reading_rows else reading_id,
            "event_id": event_rows[-1][0] if event_rows else event_id,
            "channels": self._read_channel_names(),
            "events": [event_json for _, event_json in event_rows],
        }
        _, channel_ids, times_s, values = np.array(reading_rows, float).reshape(-1, 4).T
        return Message("line", fields, {"channel": channel_ids.astype("i4"), "time_utc_s": times_s, "value": values})

    def read_history(self, channels: Collection[str]) -> LineHistory:
        """Return the readings of `channels`, and all events."""
        history = LineHistory()
        channel_names = self._read_channel_names()
        cursor = self._database.execute(
            "SELECT channel, time_s, value FROM readings WHERE channel IN (SELECT value FROM json_each(?)) ORDER BY id",
            (self._encode_channel_ids(channels),),
        )
        while rows := cursor.fetchmany(_ROWS_PER_BLOCK):
            channel_ids, times_s, values = np.array(rows).T
            history.add_reading_table(channel_names, channel_ids.astype(int), times_s, values)
        for (event_json,) in self._database.execute("SELECT json FROM events ORDER BY id"):
            history.add_event(json.loads(event_json))
        return history

    def prune_sealed_entries(
        self, last_sealed_reading_id: int, context_channels: Collection[str], context_since_s: float
    ) -> None:
        """Delete the entries that a sealed run file holds, except those that the next file needs for its depths.

        Events and the readings of `context_channels` are kept from `context_since_s`, as is the state before it.
        """
        (first_id,) = self._database.execute("SELECT coalesce(min(id), 0) FROM readings").fetchone()
        # One transaction for each block keeps the control loop's wait for the write lock short.
        for start_id in range(first_id, last_sealed_reading_id + 1, _ROWS_PER_BLOCK):
            end_id = min(start_id + _ROWS_PER_BLOCK, last_sealed_reading_id)
            with self._database:
                self._database.execute(
                    "DELETE FROM readings WHERE id BETWEEN ? AND ? "
                    "AND (time_s < ? OR channel NOT IN (SELECT value FROM json_each(?)))",
                    (start_id, end_id, context_since_s, self._encode_channel_ids(context_channels)),
                )
        with self._database:
            self._database.execute(
                "DELETE FROM events WHERE time_s < ?1 "
                "AND id IS NOT (SELECT max(id) FROM events WHERE time_s < ?1 AND kind = 'state')",
                (context_since_s,),
            )

    def close(self) -> None:
        """Close the connection."""
        self._database.close()

    def _read_channel_names(self) -> list[str]:
        """Return the names of all channels. A channel's id is its index in this list."""
        return [name for (name,) in self._database.execute("SELECT name FROM channels ORDER BY id")]

    def _register_channels(self, channels: Iterable[str]) -> dict[str, int]:
        """Insert those of `channels` that are new, and return the ids of all channels."""
        channel_ids = {name: index for index, name in enumerate(self._read_channel_names())}
        for channel in channels:
            if channel not in channel_ids:
                channel_ids[channel] = len(channel_ids)
                self._database.execute("INSERT INTO channels VALUES (?, ?)", (channel_ids[channel], channel))
        return channel_ids

    def _encode_channel_ids(self, channels: Collection[str]) -> str:
        return json.dumps([index for index, name in enumerate(self._read_channel_names()) if name in channels])
