import json

import pyarrow as pa
import pytest
from click.testing import CliRunner

from rayreplay import InputError, bench, compare, load_results
from rayreplay.cli import main
from rayreplay.collectives import FACTS, DataType, Func, Op
from rayreplay.experiments.bench.measure import measure
from rayreplay.experiments.bench.points import Method, Point
from rayreplay.experiments.bench.table import SweepTable
from rayreplay.model.options import Options
from rayreplay.results.schema import RANK_ROWS
from tests.clusters import env_flags, fault, rayreplay
from tests.threads import Ranks

DEFAULT = Method(iters=3, agg_iters=1, warmup_iters=1, check=1, blocking=0, average=1, cudagraph=0)


def point(func, size=4000, ranks=3):
    op, root = Op.sum if FACTS[func].reduces else None, 1 if FACTS[func].rooted else None
    return Point(func=func, asked_bytes=size, datatype=DataType.float32, op=op, root=root, ranks=ranks)


class ThreadEngine:
    def __init__(self):
        self.settings = []

    def measure(self, plan, settings):
        self.settings.append(settings)
        return pa.Table.from_pylist(Ranks(plan).run(**vars(settings)), RANK_ROWS)


class TimedEngine:
    """Rank r takes 10 (r + 1) microseconds for a group."""

    def measure(self, plan, settings):
        rows = [
            {"repeat": repeat, "call": call, "rank": rank, "time_us": 10.0 * (rank + 1), "wrong": call}
            for repeat in range(settings.repeat)
            for call in range(2)
            for rank in range(3)
        ]
        return pa.Table.from_pylist(rows, RANK_ROWS)


@pytest.mark.parametrize(
    ("func", "count", "size"),
    [
        (Func.AllReduce, 1000, 4000),
        (Func.Broadcast, 1000, 4000),
        (Func.Reduce, 1000, 4000),
        (Func.Send, 1000, 4000),
        (Func.AllGather, 332, 3984),
        (Func.ReduceScatter, 332, 3984),
        (Func.Gather, 332, 3984),
        (Func.Scatter, 332, 3984),
        (Func.AllToAll, 332, 3984),
        (Func.AllToAllv, 332 + 664, 3984),
    ],
)
def test_every_collective_has_nccl_tests_sizes_and_is_checked(func, count, size):
    assert (point(func).count, point(func).size_bytes) == (count, size)
    halves = measure(ThreadEngine(), point(func), DEFAULT._replace(agg_iters=2), Options()).halves
    assert [wrong for _, wrong in halves] == [0, 0 if FACTS[func].allows_in_place else None]
    assert all(time_us > 0 for time_us, _ in halves)


@pytest.mark.parametrize(("average", "time_us"), [(0, 5), (1, 10), (2, 5), (3, 15)])
def test_time_is_per_call_and_combined_over_ranks(average, time_us):
    method = DEFAULT._replace(average=average, agg_iters=2, blocking=1, check=2)
    halves = measure(TimedEngine(), point(Func.AllReduce), method, Options()).halves
    assert halves == [(time_us, 0), (time_us, 6)]


def test_graphs_are_launched_as_often_as_asked():
    engine = ThreadEngine()
    measure(engine, point(Func.AllReduce), DEFAULT._replace(cudagraph=4, check=0), Options())
    assert [(settings.graph, settings.repeat, settings.burst) for settings in engine.settings] == [
        (True, 4, 3)
    ]


def test_a_row_has_nccl_tests_columns():
    table = SweepTable()
    assert table.row(point(Func.AllReduce, 2**30, ranks=8), [(10000.0, 0), (123456.7, None)]) == (
        "  1073741824     268435456     float     sum      -1"
        "  10000.0  107.37  187.90       0   123457    8.70   15.22     N/A"
    )
    assert table.footer().splitlines()[:2] == [
        "# Out of bounds values : 0 OK",
        "# Avg bus bandwidth    : 101.563 ",
    ]


@pytest.mark.ray
def test_the_command_prints_the_table_and_fails_on_wrong_data(cluster):
    flags = ["--backend", "cpu", "--ranks", 2, "-b", 64, "--maxbytes", "1K", "-f", 4, "-d", "half", "-n", 2]
    done = rayreplay("bench", "broadcast_perf", *flags, "-r", "all", *env_flags(fault("corrupt", rank=1)))
    rows = [line.split() for line in done.stdout.splitlines() if not line.startswith("#")]
    assert [row[:5] for row in rows] == [
        [str(size), str(size // 2), "half", "none", str(root)] for root in (0, 1) for size in (64, 256, 1024)
    ]
    assert {(len(row), row[8], row[12]) for row in rows} == {(13, "1", "1")}
    assert "# Out of bounds values : 12 FAILED" in done.stdout
    assert "say nothing about GPUs" in done.stdout
    assert done.returncode == 1


@pytest.mark.parametrize(("least", "word"), [(187.8, "OK"), (188.0, "FAILED")])
def test_the_average_bus_bandwidth_is_held_against_the_minimum(least, word):
    table = SweepTable(least)
    table.row(point(Func.AllReduce, 2**30, ranks=8), [(10000.0, 0)] * 2)
    assert table.footer().splitlines()[1] == f"# Avg bus bandwidth    : 187.905 {word}"


@pytest.mark.ray
def test_a_sweep_for_ci_gives_json_a_folder_and_a_status(cluster, tmp_path):
    flags = ["--backend=cpu", "--ranks=2", "-b64", "-e256", "-f4", "-n2", "--json", "--out", tmp_path / "a"]
    done = rayreplay("bench", "sendrecv", *flags, "--min-busbw=1000")
    printed = json.loads(done.stdout)
    assert (done.returncode, printed["ok"], printed["wrong"]) == (1, False, 0)
    assert [row["size_bytes"] for row in printed["rows"]] == [64, 64, 256, 256]
    report = json.loads(CliRunner().invoke(main, ["report", str(tmp_path / "a"), "--json"]).stdout)
    assert [(row["size_bytes"], row["samples"]) for row in report["timings"]] == [(64, 2), (256, 2)]
    assert all(row["median_us"] > 0 for row in report["timings"])

    sizes = {"minbytes": 64, "maxbytes": "256", "stepfactor": 4, "iters": 2}
    broken = {"backend": "cpu", "env": fault("corrupt", rank=1), "out": tmp_path / "b"}
    result = bench("sendrecv", ranks=2, **sizes, **broken)
    assert (result.ok, result.wrong, result.rows["wrong"].to_pylist()) == (False, 4, [2, None] * 2)
    stored = load_results(tmp_path / "b")
    assert stored.ranks["wrong"].to_pylist() == [0, 1] * 4
    assert {finding.culprits for finding in stored.findings if finding.kind == "wrong_data"} <= {(), (1,)}
    assert compare(tmp_path / "a", stored).regressed()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"iters": 0}, "iters must be"), ({"min_busbw": float("nan")}, "min-busbw"), ({"repeat": 2}, "repeat")],
)
def test_bad_keywords_say_why(options, message):
    with pytest.raises(InputError, match=message):
        bench("allreduce", **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hypercube"], "not one of broadcast"),
        (["allreduce", "-d", "float128"], "not one of int8"),
        (["allreduce", "-b", "1G"], "above -e"),
        (["reduce", "-r", "1"], "a rank from 0 to 0"),
        (["allreduce", "-b", "8", "-i", "0"], "never reaches"),
    ],
)
def test_bad_flags_say_why(arguments, message):
    result = CliRunner().invoke(main, ["bench", *arguments])
    assert (result.exit_code, message in result.stderr) == (2, True)
