"""Reads the events in some text, for tests."""

from rayreplay.readers import text
from rayreplay.readers.sources import expand


def read_all_events(folder, content):
    """Every event in a file with this content, as dictionaries, with `fields` as one too."""
    path = folder / "job.log"
    path.write_bytes(content.encode())
    rows = text.combine([text.parse(*expand([path]))]).events.to_pylist()
    return [row | {"fields": dict(row["fields"])} for row in rows]


def read_events(folder, content):
    """The same, without those that only mark where a process's output begins and ends."""
    return [event for event in read_all_events(folder, content) if event["kind"] != "output"]


def values(events, *names):
    """For each event, some of its columns or fields."""
    return [tuple(event.get(name, event["fields"].get(name)) for name in names) for event in events]
