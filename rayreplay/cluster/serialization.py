"""Sending Arrow tables between the driver and the ranks on an old Ray."""

import pickle

import pyarrow as pa
import ray


def send_tables_without_pandas() -> None:
    """Call this in the driver and in each actor. It changes nothing from Ray 2.51 on.

    An older Ray imports pandas to pickle a table. Without pandas it prints a traceback. Arrow's own
    pickling needs no pandas, so this has Ray use that.
    """
    if tuple(map(int, ray.__version__.split(".")[:2])) < (2, 51):
        ray.util.register_serializer(pa.Table, serializer=pickle.dumps, deserializer=pickle.loads)
