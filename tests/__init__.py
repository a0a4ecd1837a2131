"""The test suite. Helpers that several folders use are plain modules here."""

from pathlib import Path

TRACES = Path(__file__).parent.parent / "examples" / "traces"
