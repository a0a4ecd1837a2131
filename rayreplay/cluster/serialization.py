"""Sending Arrow tables between the driver and the ranks on an old Ray."""

import pyarrow as pa
import ray


def send_tables_as_ipc() -> None:
    """Call this in the driver and in each actor. It changes nothing from Ray 2.51 on.

    An older Ray imports pandas to pickle a table. Without pandas it prints a traceback and then uses Arrow's
    IPC format, so this chooses that format from the start.
    """
    if tuple(map(int, ray.__version__.split(".")[:2])) < (2, 51):
        ray.util.register_serializer(pa.Table, serializer=_to_ipc, deserializer=_from_ipc)


def _to_ipc(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def _from_ipc(data: bytes) -> pa.Table:
    return pa.ipc.open_stream(data).read_all()
