"""A table of tasks is an input: edited, filtered, built by hand, or back from pandas and Polars."""

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from rayreplay.api.trace import load
from rayreplay.errors import InputError
from tests import TRACES
from tests.jobs import assert_same_group_calls, assert_same_tasks, generate, task_table


@pytest.fixture(scope="module")
def trace():
    return load(TRACES / "all_ops" / "logs")


def table(ranks=2, **columns):
    defaults = {"rank": list(range(ranks)), "func": "AllReduce", "count": 8, "datatype": "float32"}
    given = {name: value for name, value in (defaults | columns).items() if value is not None}
    return pa.table({name: v if isinstance(v, list | pa.Array) else [v] * ranks for name, v in given.items()})


@pytest.mark.parametrize(
    "through",
    [
        lambda tasks: tasks,
        lambda tasks: tasks.to_pandas(),
        lambda tasks: pa.Table.from_pandas(tasks.to_pandas(), preserve_index=True),
        pl.from_arrow,
        lambda tasks: pl.from_arrow(tasks).to_arrow(),
        lambda tasks: pa.Table.from_pylist(tasks.to_pylist()),
        lambda tasks: tasks.sort_by("call"),
    ],
    ids=["arrow", "pandas", "from pandas", "polars", "from polars", "plain values", "sorted by call"],
)
def test_the_tasks_of_a_trace_load_as_that_trace(trace, through):
    again = load(through(trace.tasks))
    assert again.tasks.to_pylist() == trace.tasks.to_pylist()
    assert again.group_calls.to_pylist() == trace.group_calls.to_pylist()
    assert again.communicators == trace.communicators


def test_a_generated_job_loads_as_its_plan():
    job = generate(1, data=2, tensor=2, pipeline=2, expert=2, native=True)
    loaded = load(task_table(job))
    assert_same_tasks(loaded, job)
    assert_same_group_calls(loaded, job)


def test_doubled_counts_double_the_sizes(trace):
    edited = load(pl.from_arrow(trace.tasks).with_columns(pl.col("count") * 2))
    assert edited.group_calls["size_bytes"] == pc.multiply(trace.group_calls["size_bytes"], 2)
    assert edited.findings == ()


def test_filtered_rows_keep_their_calls(trace):
    kept = load(trace.tasks.filter(pc.field("func") == "Broadcast"))
    assert kept.group_calls["name"].to_pylist() == ["Broadcast"] * 9


def test_a_rank_that_is_filtered_out_is_absent_and_not_at_fault(trace):
    kept = load(trace.tasks.filter(pc.field("rank") != 3))
    assert [(finding.kind, finding.culprits) for finding in kept.findings] == [("partial", ())]


def test_a_table_joined_to_itself_makes_each_call_twice(trace):
    twice = load(pa.concat_tables([trace.tasks, trace.tasks]))
    assert twice.group_calls["name"].to_pylist() == trace.group_calls["name"].to_pylist() * 2


def test_four_columns_are_enough():
    loaded = load(table(3, func="allreduce", count=pa.array([8, 8, 8], pa.uint8()), datatype=7))
    [call] = loaded.group_calls.to_pylist()
    assert (call["name"], call["nranks"], call["datatype"], call["op"]) == ("AllReduce", 3, "float32", "sum")
    assert (call["size_bytes"], call["in_place"], call["skipped"]) == (32, False, None)


def test_times_and_states_are_kept_unless_the_columns_mean_something_else():
    kept = load(table(time_us=[5, 7], state=["started", None])).tasks
    assert kept.select(["time_us", "state"]).to_pydict() == {"time_us": [5, 7], "state": ["started", None]}
    own = load(table(time_us="noon", state=[1, 2], time_ms=3, states="x")).tasks
    assert (own["time_us"].null_count, own["state"].null_count) == (2, 2)


def test_members_default_to_the_ranks_that_call():
    loaded = load(table(4, comm=[7, 9, 7, 9]))
    assert loaded.communicators["ranks"].to_pylist() == [[0, 2], [1, 3]]


def test_arguments_that_the_function_does_not_take_are_dropped():
    task = load(table(func="AllGather", op="max", root=1, scalar_on_device=True)).tasks.to_pylist()[0]
    assert (task["op"], task["root"], task["scalar_on_device"]) == (None, None, None)


def test_premulsum_keeps_where_each_rank_holds_its_scalar():
    tasks = load(table(op="premulsum", scalar_on_device=[True, False], in_place=[False, True])).tasks
    assert tasks["scalar_on_device"].to_pylist() == [True, False]
    assert tasks["in_place"].to_pylist() == [False, True]


def test_alltoallv_is_packed_unless_it_has_displacements():
    counts = {"send_counts": [[1, 2], [3, 4]], "recv_counts": [[1, 3], [2, 4]]}
    loaded = load(table(func="AllToAllv", **counts, recv_displs=[[9, 2], None]))
    assert loaded.tasks["count"].to_pylist() == [4, 7]
    assert loaded.tasks["send_displs"].to_pylist() == [[0, 1], [0, 3]]
    assert loaded.tasks["recv_displs"].to_pylist() == [[9, 2], [0, 2]]
    assert loaded.findings == ()


UNEVEN = {"func": "AllToAllv", "send_counts": [[2, 2], [2, 2]], "recv_counts": [[2, 2], [2, 2]]}


@pytest.mark.parametrize(
    ("columns", "error"),
    [
        ({"datatype": None}, "has no column 'datatype'"),
        ({"inplace": True}, "rename it to 'in_place'"),
        ({"func": ["AllReduce", "Barrier"]}, "row 1, column 'func': 'Barrier' is none of Broadcast"),
        ({"func": ["AllReduce", None]}, "row 1, column 'func': a value is needed"),
        ({"datatype": [[7], [7]]}, "row 0, column 'datatype'"),
        ({"count": [8, 2.5]}, "row 1, column 'count': 2.5 does not fit int64"),
        ({"count": [8, float("nan")]}, "row 1, column 'count': a value is needed"),
        ({"count": ["8", "many"]}, "row 1, column 'count': 'many'"),
        ({"count": [8, -1]}, "row 1, column 'count': -1 is negative"),
        ({"count": [8, 2**61]}, "row 1, column 'count': .* beyond the limit"),
        ({"rank": [0, 2**40]}, "row 1, column 'rank'"),
        ({"nranks": 2**31 - 1}, "row 0, column 'nranks': .* beyond the limit"),
        ({"nranks": [2, 3]}, "row 1, column 'nranks': 3, but row 0 has 2"),
        ({"comm": [0, None]}, "row 1, column 'comm'"),
        ({"comm_rank": [0, 0]}, "row 1, column 'rank': 1, but row 0 has 0"),
        ({"comm_rank": [0, 2]}, "row 1, column 'comm_rank': 2 is outside a communicator of 2"),
        ({"rank": [0, 5], "nranks": 3}, "row 0, column 'comm_rank': it is needed"),
        ({"func": "Broadcast"}, "row 0, column 'root'"),
        ({"func": "Send", "root": [1, 2]}, "row 1, column 'root': 2 is outside"),
        ({"func": "AllToAll", "in_place": True}, "row 0, column 'in_place': AllToAll is never"),
        ({"func": "AllToAllv"}, "row 0, column 'send_counts'"),
        (UNEVEN | {"recv_counts": [[2, 2], [2]]}, "row 1, column 'recv_counts': the list needs 2"),
        (UNEVEN | {"send_displs": [[0, 2], [0, -2]]}, "row 1, column 'send_displs'"),
        (UNEVEN | {"recv_displs": [[0, 2], [1, 0]]}, "row 1, column 'recv_displs': .* overlap"),
    ],
)
def test_an_error_names_the_row_and_the_column(columns, error):
    with pytest.raises(InputError, match=error):
        load(table(**columns))


def test_a_table_without_rows_is_refused(trace):
    with pytest.raises(InputError, match="has no rows"):
        load(trace.tasks[:0])
