"""Keeps Arrow from importing pandas."""

import sys

import pyarrow as pa


class _NoPandas:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ImportError(name)


def leave_pandas_unloaded() -> None:
    """Arrow looks for pandas once, at its first array. A process with no use for it saves 0.2 s and more."""
    sys.meta_path.insert(0, finder := _NoPandas())
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(finder)
