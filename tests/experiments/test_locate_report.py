"""The traffic that `locate` chooses, what it prints, and the pointers to it."""

import json
import random
import re

import pyarrow as pa
import pytest
from click.testing import CliRunner

import rayreplay
from rayreplay.api.locate import NodeReport
from rayreplay.cli import main
from rayreplay.collectives import DataType, Func, Op
from rayreplay.experiments.locate.result import LocateResult
from rayreplay.experiments.locate.traffic import CallKind, Traffic, costliest_kinds, standard_mix
from rayreplay.findings import Finding
from rayreplay.model.hostlist import compress_hostlist, expand_hostlist
from rayreplay.report.overview import locate_hint
from tests.clusters import all_reduces
from tests.replays import make_rows
from tests.results.runs import make_result
from tests.simulated_nodes import simulate


def simulated_report(nodes, faults, hosts=None, **search_options):
    search, _ = simulate(nodes, faults, **search_options)
    result = LocateResult(
        node_ids=[f"{node:04x}" * 14 for node in range(nodes)],
        hosts=hosts or [f"gpu{node:02}" for node in range(nodes)],
        room=[8] * nodes,
        evidence=search.evidence(),
        measurements=search.measurements,
        kinds=costliest_kinds(standard_mix()),
        from_trace=False,
        bus_bytes=2e8,
        backend="gpu",
        shared_gpu=False,
        socket_hosts=[],
        all_links=search.links,
        failure=None,
    )
    return NodeReport(result)


@pytest.fixture
def printed(monkeypatch):
    def invoke(found, *flags):
        monkeypatch.setattr("rayreplay.cli.locate.locate", lambda *_, **__: found)
        return CliRunner().invoke(main, ["locate", *map(str, flags)])

    return invoke


def test_the_costliest_kinds_are_kept_at_their_size():
    def calls(func, count, times):
        task = {"func": func, "count": count, "datatype": "float32", "op": "sum"}
        return [task | {"rank": rank} for _ in range(times) for rank in range(4)]

    rows = calls("AllReduce", 1, 10) + calls("AllGather", 1 << 22, 3) + calls("AllReduce", 1 << 26, 1)
    kinds = costliest_kinds(rayreplay.load(pa.Table.from_pylist(rows))._plan)
    assert [(kind.func, kind.size_bytes) for kind in kinds] == [
        (Func.AllReduce, 256 << 20),
        (Func.AllGather, 64 << 20),
    ]
    assert kinds[1].weight == pytest.approx(3 * kinds[0].weight)
    traffic = Traffic(kinds, ranks=16)
    assert traffic.plan.group_calls["size_bytes"].to_pylist() == [256 << 20, 64 << 20]
    times = pa.table({"call": [0, 1] * 3, "time_us": [100.0, 20, 100, 20, 900, 20]})
    assert traffic.time_us(times, 0.5) == pytest.approx((100 + 3 * 20) / 4)


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
def test_every_function_can_be_remade_for_any_number_of_ranks(ranks):
    kinds = [CallKind(func, DataType.float16, Op.sum, False, 2, 1) for func in Func if func != Func.Recv]
    plan = Traffic(kinds, ranks).plan
    assert set(plan.group_calls["skipped"].to_pylist()) == {None}
    assert max(plan.group_calls["step"].to_pylist()) + 1 == len(kinds) + (4 if ranks > 1 else 0)  # two roots
    assert min(plan.group_calls["size_bytes"].to_pylist()) > 0
    assert [finding for finding in plan.findings if finding.severity == "error"] == []


def test_the_time_of_messages_covers_all_ranks_and_they_cross_between_the_nodes():
    kinds = [CallKind(func, DataType.int8, None, False, 4096, 1) for func in (Func.Send, Func.AllGather)]
    traffic = Traffic(kinds, ranks=4)
    sends = [task for task in traffic.plan.tasks.to_pylist() if task["func"] == "Send"]
    assert [(task["rank"], task["root"]) for task in sends] == [(0, 2), (1, 3), (2, 0), (3, 1)]
    names = traffic.plan.group_calls["name"].to_pylist()
    assert names == ["Send/Recv", "Send/Recv", "AllGather"]
    assert traffic.time_us(pa.table({"call": [0, 1, 2], "time_us": [10.0, 50, 30]}), 0.5) == 40


def test_the_output_names_each_fault_and_ends_with_the_nodes_to_exclude(printed, tmp_path):
    faults = {(3, "gpu", 5): "wrong_data", 4: 1.5, 9: "hangs", (0, 7): 3.0}
    found = simulated_report(12, faults, links=True, gpus=dict.fromkeys(range(12), 8))
    done = printed(found, "--html", tmp_path / "map.html")
    assert done.exit_code == 1
    assert done.stdout.splitlines()[-3:] == [
        "Faults found: gpu03 gives wrong data (GPU 5), gpu04 is slow, gpu09 hangs, the link between gpu00 "
        "and gpu07 is slow. Good: 9 of 12 nodes.",
        "  rayreplay: --exclude 'gpu[03-04,09]'",
        "  Slurm: sbatch --exclude='gpu[03-04,09]'",
    ]
    report = json.loads(printed(found, "--json").stdout)
    assert report["nodes"] == found.nodes.to_pylist()
    assert report["links"] == found.links.to_pylist()
    assert report["trials"] == found.trials.to_pylist()
    assert [round(report["nodes"][node]["slowdown_pct"]) for node in (0, 4)] == [0, 50]
    assert [(link["hosts"], link["verdict"]) for link in report["links"]] == [(["gpu00", "gpu07"], "slow")]
    assert (tmp_path / "map.html").read_text().count('title="gpu00 + gpu07: +200% in 3 trials"') == 1


@pytest.mark.parametrize(
    ("nodes", "faults", "status", "words"),
    [
        (4, {}, 0, "Passed: All 4 nodes are good."),
        (2, {}, 0, "With two nodes there is no other pair"),
        (2, {(0, 1): "hangs"}, 1, "Cannot tell: Something is wrong"),
        (4, {0: 2.0, 3: 2.0}, 1, "Half of the nodes or more"),
    ],
)
def test_it_says_what_cannot_be_told_and_then_excludes_nobody(printed, nodes, faults, status, words):
    done = printed(simulated_report(nodes, faults))
    assert (done.exit_code, words in done.stdout, "--exclude" in done.stdout) == (status, True, False)


def test_a_host_with_several_nodes_of_ray_is_excluded_by_id():
    hosts = ["a", "a", "b.example.org", "c", "d", "e"]
    found = simulated_report(6, {1: "crashes", 2: "crashes"}, hosts)
    assert found.exclude == f"b,{found.nodes['node_id'][1].as_py()}"


def test_names_stay_text_and_a_large_cluster_has_a_small_page(printed, tmp_path):
    found = simulated_report(1024, {700: "crashes"}, [f"<b>$(id)\x1b{node}" for node in range(1024)])
    done = printed(found, "--html", tmp_path / "map.html")
    page = (tmp_path / "map.html").read_text()
    assert "\x1b" not in done.stdout + page
    assert "--exclude '<b>$(id)" in done.stdout
    assert "<b>$" not in page + found._repr_html_()
    assert len(done.stdout.splitlines()) < 40
    assert len(page) < 300_000
    assert re.search(r'<td class="crashes" title="[^"]*700', page)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--slower-than=0"], "above 0"),
        (["--include-faulty"], "leave out --include-faulty"),
        (["--calls=9"], "no group call is selected"),
        (["--html=/no/such/folder/map.html"], "there is no folder"),
    ],
)
def test_useless_options_are_refused_before_ray_starts(flags, words, monkeypatch):
    monkeypatch.setattr("rayreplay.experiments.locate.run.TrialRunner", None)
    done = CliRunner().invoke(main, ["locate", *flags])
    assert (done.exit_code, words in done.stderr) == (2, True), done.stderr


def test_a_compressed_list_expands_to_the_same_hosts():
    assert compress_hostlist(["node07", "login", "node01", "node02"]) == "login,node[01-02,07]"
    choose = random.Random(0)
    for _ in range(100):
        forms = ["n{}", "n{:03}", "r1n{}", "n{}.example.org", "10.0.0.{}", "{}", "n"]
        names = {choose.choice(forms).format(choose.randrange(12)) for _ in range(choose.randrange(30))}
        assert sorted(expand_hostlist(compress_hostlist(names))) == sorted(names)


def test_run_points_to_locate_where_it_cannot_place_a_fault():
    plan = rayreplay.load(all_reduces(ranks=4))._plan

    def hang(*culprits):
        finding = Finding(rule="stuck-call", kind="stuck", severity="error", message="", culprits=culprits)
        return make_result(plan, findings=[finding], complete=False, per_node=1)

    assert "Wrong data spreads" in locate_hint(make_result(plan, make_rows(plan, wrong=1)))
    assert "hangs inside a collective" in locate_hint(hang())
    assert "slow node" in locate_hint(make_result(plan, per_node=1))
    assert locate_hint(hang(2)) is None
    assert locate_hint(make_result(plan, per_node=4)) is None
