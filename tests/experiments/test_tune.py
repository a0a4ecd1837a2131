"""`tune` on a stand-in library with a known cost model, which loads the real plugin."""

import contextlib
import json
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import rayreplay
from rayreplay.cli import main
from rayreplay.cluster.node_folder import compile_library
from rayreplay.collectives import Func
from rayreplay.errors import InputError, ReplayError
from rayreplay.experiments.tune import PLUGIN_SOURCE, tuning
from rayreplay.experiments.tune.choices import Choice, read_choices
from rayreplay.experiments.tune.kinds import find_kinds, tunable_calls
from rayreplay.experiments.tune.race import Race
from tests.experiments.simulated import SimulatedRunner
from tests.results.runs import make_result
from tests.stand_ins import needs_cc
from tests.tunable_library import MIB, TunableLibrary, flat, planted

pytestmark = needs_cc


def trace(*calls, ranks=(0, 1, 2, 3), comm=0):
    """Each call is a collective and its count of bytes for each rank."""
    rows = [
        {"rank": rank, "comm": comm, "func": func, "count": count, "datatype": "uint8", "root": 0}
        for rank in ranks
        for func, count in calls
    ]
    return pa.Table.from_pylist(rows)


SMALL, LARGE = ("AllReduce", 4096), ("AllReduce", 8 * MIB)
JOB = rayreplay.load(trace(*[SMALL] * 3, LARGE, ("AllGather", MIB), ("ReduceScatter", MIB)))
BEST = {
    ("AllReduce", 4096, "tree", "ll", None),
    ("AllReduce", 8 * MIB, "ring", "ll128", None),
    ("AllGather", 4 * MIB, "ring", "simple", 4),
}


@pytest.fixture(scope="module")
def plugin():
    return compile_library(PLUGIN_SOURCE)


@pytest.fixture
def cluster_of(monkeypatch, tmp_path, plugin):
    """Puts `tune` on a simulated cluster. `fault(trial, number, choice)` may change a trial's outcome."""

    def make(model=planted, *, noise=0.01, seed=0, cc=True, fault=lambda *_: None, **library):
        def outcome(trial, number):
            calls = trial.plan.group_calls.to_pylist()
            comms = {
                n: TunableLibrary(trial.options.env, n, 1, model, **library)
                for n in {c["nranks"] for c in calls}
            }
            times = [comms[call["nranks"]].call(Func[call["name"]], call["size_bytes"]) for call in calls]
            first, comm = calls[0], comms[calls[0]["nranks"]]
            changed = fault(trial, number, comm.choose(Func[first["name"]], first["size_bytes"])) or {}
            return {"time_us": times, "log": comm.take_log(), **changed}

        class Folder(contextlib.nullcontext):
            def __init__(self, *_):
                super().__init__(self)

            def write(self, name, data):
                (path := tmp_path / f"{uuid.uuid4()}-{name}").write_bytes(data)
                return str(path)

            def compile(self, source):
                return plugin if cc else None

        versions = {"rccl": "2.28.3"} if library.get("builtin") else None
        runner = SimulatedRunner(outcome, noise=noise, seed=seed, versions=versions)
        monkeypatch.setattr(tuning, "TrialRunner", runner.with_options)
        monkeypatch.setattr(tuning, "NodeFolder", Folder)
        monkeypatch.setattr(tuning, "monotonic", runner.clock)
        return runner

    return make


def rules(found):
    keys = ("collective", "max_bytes", "algorithm", "protocol", "channels")
    return {tuple(rule[key] for key in keys) for rule in found.rules.to_pylist()}


def test_the_planted_rules_are_found_and_the_files_bring_them_about(cluster_of, tmp_path):
    runner = cluster_of()
    found = rayreplay.tune(JOB, out=tmp_path / "tuned")
    assert (found.verdict, rules(found), found.warnings) == ("tuned", BEST, ())
    calls = [(Func[call["name"]], call["size_bytes"]) for call in JOB._plan.group_calls.to_pylist()]
    default, tuned = (TunableLibrary(env, 4, 1) for env in ({}, found.env))
    true_pct = 100 * (
        sum(tuned.call(*call) for call in calls) / sum(default.call(*call) for call in calls) - 1
    )
    assert found.interval_pct[0] < true_pct < found.interval_pct[1] < -10
    assert TunableLibrary(found.env, 4, 2).choose(*calls[0]) == ("RING", "SIMPLE", 8)  # on other nodes

    assert found.variables == {"NCCL_ALGO": "allreduce:ring", "NCCL_PROTO": "allreduce:ll128"}
    assert "export NCCL_PROTO=allreduce:ll128\n" in (tmp_path / "tuned/variables.env").read_text()
    assert "allreduce,4096,4096,tree,ll,-1,1,4,-1,-1\n" in (tmp_path / "tuned/tuner.csv").read_text()
    assert all(trial.options.validate for trial in runner.trials)
    assert runner.starts < 60
    assert "<table" in found._repr_html_()
    with pytest.raises(InputError, match=r"already holds .*tuner\.csv"):
        rayreplay.tune(JOB, out=tmp_path / "tuned")


@pytest.mark.parametrize("seed", range(4))
def test_pure_noise_gives_no_rule(cluster_of, tmp_path, seed):
    cluster_of(flat, noise=0.03, seed=seed)
    found = rayreplay.tune(trace(SMALL, ("AllGather", MIB)), out=tmp_path / "tuned")
    assert (found.verdict, len(found.rules), found.variables, found.change_pct) == ("defaults", 0, {}, 0)
    assert [path.name for path in (tmp_path / "tuned").iterdir()] == ["tune.json"]


def test_a_gain_that_the_whole_trace_does_not_show_is_dropped(cluster_of):
    def only_alone(trial, number, choice):
        """In the whole trace the large AllReduce takes the same time whatever is chosen."""
        whole = len(trial.plan.group_calls) == 2
        return {"time_us": [100 * planted(Func.AllReduce, 4096, *choice), 100]} if whole else None

    cluster_of(fault=only_alone)
    found = rayreplay.tune(trace(SMALL, LARGE))
    assert rules(found) == {("AllReduce", 4096, "tree", "ll", None)}
    assert found.change_pct == pytest.approx(-20, abs=1.5)


@pytest.mark.parametrize(("status", "text"), [("wrong_data", "delivered wrong data"), ("hung", "hung")])
def test_a_fast_candidate_that_goes_wrong_once_is_never_used(cluster_of, status, text):
    def fault(trial, number, choice):
        small = trial.plan.group_calls["size_bytes"][0].as_py() == 4096
        return {"status": status} if small and choice[:2] == ("RING", "LL128") else None

    cluster_of(fault=fault)
    found = rayreplay.tune(trace(SMALL, LARGE))
    assert rules(found) == {("AllReduce", 4096, "tree", "ll", None)}
    assert found.warnings == (f"Never use ring/ll128 here: it {text} in AllReduce of 4 KiB on 4 ranks.",)
    assert "ll128" not in str(found.variables)


def test_a_candidate_counts_only_if_the_log_shows_it(cluster_of, tmp_path):
    overridden = (
        "AllReduce: 4096 Bytes -> Algo RING proto SIMPLE channel{Lo..Hi}={0..7}\nTUNER/rayreplay: Loaded"
    )
    cluster_of(fault=lambda trial, number, choice: {"log": overridden} if choice[0] == "TREE" else None)
    assert rules(rayreplay.tune(trace(SMALL), out=tmp_path)) == {("AllReduce", 4096, "ring", "ll", None)}
    (kind,) = json.loads((tmp_path / "tune.json").read_text())["kinds"]
    rejected = {one["rejected"] for one in kind["candidates"] if one["algorithm"] == "tree"}
    assert rejected == {"not used: the log shows ring/simple/8"}

    cluster_of(fault=lambda *_: {"log": ""})
    found = rayreplay.tune(trace(SMALL))
    assert (found.verdict, "log names no algorithm" in found.warnings[0]) == ("inconclusive", True)


def test_rccl_reads_the_file_without_a_plugin(cluster_of, tmp_path):
    cluster_of(builtin=True, cc=False)
    found = rayreplay.tune(trace(SMALL), out=tmp_path)
    assert rules(found) == {("AllReduce", 4096, "tree", "ll", None)}
    assert found.env == {"NCCL_TUNER_CONFIG_FILE": str(tmp_path / "tuner.csv")}


@pytest.mark.parametrize(("old", "prefix"), [(False, "allreduce:"), (True, "")])
def test_without_a_compiler_nccl_gets_variables(cluster_of, old, prefix):
    runner = cluster_of(cc=False, old=old)
    found = rayreplay.tune(trace(SMALL, SMALL, ("Broadcast", 64)))
    assert (len(found.rules), "there is no `cc`" in found.warnings[0]) == (0, True)
    assert found.variables == {"NCCL_ALGO": f"{prefix}tree", "NCCL_PROTO": f"{prefix}ll"}
    assert not any("ll128" in trial.options.env.get("NCCL_PROTO", "") for trial in runner.trials)


def test_more_channels_take_a_variable(cluster_of):
    cluster_of(lambda func, size, algorithm, protocol, channels: 8 / channels)
    found = rayreplay.tune(trace(("Broadcast", MIB)))
    assert (len(found.rules), found.variables) == (0, {"NCCL_MIN_NCHANNELS": "16"})


@pytest.mark.parametrize(("budget", "verdict"), [(10, "inconclusive"), (60, "inconclusive"), (150, "tuned")])
def test_the_budget_is_kept(cluster_of, budget, verdict):
    runner = cluster_of()
    found = rayreplay.tune(trace(SMALL), budget=budget)
    assert runner.now_s <= budget
    assert (found.verdict, "raise --budget" in " ".join(found.warnings)) == (verdict, budget < 150)


def test_the_search_is_in_lockstep_and_the_confirmation_in_the_users_mode(cluster_of):
    runner = cluster_of()
    table = pa.concat_tables([trace(SMALL, ranks=(0, 1)), trace(LARGE, ranks=(2, 3), comm=1)])
    rayreplay.tune(table, mode="overlap", env={"NCCL_DEBUG": "WARN"}, budget=200)
    seen = {
        (len(t.plan.group_calls), t.options.mode, t.log_rank, "NCCL_DEBUG" in t.options.env)
        for t in runner.trials
    }
    assert seen == {(2, "overlap", 0, True), (1, "lockstep", 0, False), (1, "lockstep", 2, False)}


def command(tmp_path, table, *arguments):
    pq.write_table(table, tmp_path / "job.parquet")
    return CliRunner().invoke(
        main, ["tune", str(tmp_path / "job.parquet"), "-o", str(tmp_path / "out"), *arguments]
    )


def test_the_command_prints_json_or_a_table(cluster_of, tmp_path):
    cluster_of()
    done = command(tmp_path, trace(SMALL), "--json")
    found = json.loads(done.stdout)
    assert (done.exit_code, found["rules"][0]["algorithm"]) == (0, "tree")
    assert found["low_pct"] < found["change_pct"] < found["high_pct"] < 0
    (tmp_path / "again").mkdir()
    text = command(tmp_path / "again", trace(SMALL)).stdout
    assert all(part in text for part in ("ring/simple/8", "tree/ll", "kept", "Tuned: ", "out/tuner.env"))


@pytest.mark.parametrize("error", [KeyboardInterrupt(), ReplayError("a node was lost: n3")])
def test_the_measurements_outlive_an_interrupt_or_a_lost_node(cluster_of, tmp_path, error):
    def fault(trial, number, choice):
        if number == 9:
            raise error

    cluster_of(fault=fault)
    done = command(tmp_path, trace(SMALL))
    assert (done.exit_code, "not confirmed" in done.stdout, "Stopped early" in done.stdout) == (3, True, True)
    stored = json.loads((tmp_path / "out/tune.json").read_text())
    assert (stored["rules"], stored["verdict"], len(stored["kinds"][0]["candidates"])) == (
        [],
        "inconclusive",
        5,
    )


def test_a_trace_that_fails_with_the_defaults_is_not_tuned(cluster_of, tmp_path):
    cluster_of(fault=lambda *_: {"status": "wrong_data"})
    done = command(tmp_path, trace(SMALL))
    assert (done.exit_code, "fails with the library's defaults" in done.stderr) == (3, True)


@pytest.mark.parametrize(
    ("table", "arguments", "text"),
    [
        (trace(("AllToAll", 64)), (), "nothing to tune"),
        (trace(SMALL, ranks=[0]), (), "nothing to tune"),
        (trace(SMALL), ("--env", "NCCL_PROTO=LL"), "NCCL_PROTO is set"),
        (trace(SMALL), ("--env", "NCCL_MAX_CHANNELS=2"), "did you mean"),
        (trace(SMALL), ("--budget", "nan"), "budget must be"),
    ],
)
def test_useless_tuning_is_refused_before_any_node_is_held(cluster_of, tmp_path, table, arguments, text):
    runner = cluster_of()
    done = command(tmp_path, table, *arguments)
    assert (done.exit_code, text in done.stderr, runner.reserved) == (2, True, False)


def test_kinds_are_what_a_tuner_can_tell_apart():
    rows = [
        {"rank": rank, "comm": comm, "group": group, "func": "AllGather", "count": count, "datatype": "uint8"}
        for comm, ranks in enumerate([(0, 1), (1, 2)])
        for rank in ranks
        for group, counts in enumerate([[300], [500], [600], [200, 250], [10, 400]], 10 * comm)
        for count in counts
    ]
    plan = rayreplay.load(pa.Table.from_pylist(rows))._plan
    assert tunable_calls(plan).sum() == 8  # the library asks twice for 10 and 400, but once for 200 and 250
    kinds = find_kinds(plan, make_result(plan, per_node=2))
    found = {(kind.nodes, kind.min_bytes, kind.max_bytes, len(kind.calls)) for kind in kinds}
    assert found == {(nodes, *sizes) for nodes in (1, 2) for sizes in [(600, 1000, 3), (1200, 1200, 1)]}


def test_the_lines_of_the_barriers_own_allreduce_are_left_out():
    log = (
        "n1:7:7 [0] NCCL INFO AllReduce: 4 Bytes -> Algo TREE proto LL channel{Lo..Hi}={0..0}\n"
        "n1:7:7 [0] NCCL INFO AllGather: 1024 Bytes -> Algo NVLS_TREE proto SIMPLE channel{Lo..Hi}={2..5}\n"
    )
    assert read_choices(log, log).shows(Choice("nvls_tree", "simple", 4))
    assert not read_choices(log, log).shows(Choice("nvls_tree", "simple", 8))


def test_a_race_finds_the_best_and_drops_losers_early():
    rng, costs, wins = np.random.default_rng(0), [1.0, 1.5, 0.9, 2.0, 0.8, 1.0, 1.3, 0.95], 0
    for _ in range(200):
        measured = []

        def measure(batch, measured=measured):
            measured.append(batch["kind"])
            return {"kind": costs[batch["kind"]] * np.exp(rng.normal(0, 0.03))}

        race = Race({"kind": 0}, {"kind": range(1, 8)})
        race.run(measure, lambda: True)
        wins += race.winner("kind") == 4
        assert (measured.count(3), len(measured) <= 16) == (1, True)
    assert wins >= 196
