"""The tuner plugin: called as the library calls it, put on Ray's nodes, and obeyed by the real library."""

import ctypes
import os

import pyarrow as pa
import pytest

import rayreplay
from rayreplay.cluster.node_folder import NodeFolder, compile_library
from rayreplay.collectives import Func
from rayreplay.experiments.trials import TrialRunner
from rayreplay.experiments.tune import PLUGIN_SOURCE
from rayreplay.experiments.tune.choices import Choice
from rayreplay.experiments.tune.kinds import find_kinds
from rayreplay.experiments.tune.measure import KindTimer
from rayreplay.model.options import Options
from tests.clusters import LocalCluster, fault
from tests.gpu import needs_gpu
from tests.results.runs import make_result
from tests.stand_ins import needs_cc
from tests.tunable_library import TunableLibrary

pytestmark = needs_cc
DEFAULT = ("RING", "SIMPLE", 8)
RULES = """# a comment
allreduce,100,200,nvls,simple,-1,-1,-1
allreduce,100,200,tree,ll,2,2,16
allreduce,201,300,tree,ll128,0,-1,-1,-1,1
allgather,0,18446744073709551615,ring,ll,-1,-1,16,1,-1
"""


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    (path := tmp_path_factory.mktemp("plugin") / "plugin.so").write_bytes(compile_library(PLUGIN_SOURCE))
    return str(path)


@pytest.fixture
def load(plugin, tmp_path):
    def library(text, nranks=16, nodes=2):
        if text is not None:
            (tmp_path / "tuner.csv").write_bytes(text.encode())
        env = {"NCCL_TUNER_PLUGIN": plugin, "NCCL_TUNER_CONFIG_FILE": str(tmp_path / "tuner.csv")}
        return TunableLibrary(env, nranks, nodes)

    return library


@pytest.mark.parametrize(
    "text",
    [
        RULES,
        "\ufeff" + RULES.replace("\n", "\r\n"),
        RULES.upper().replace(",", " , ").replace("\n", " \n\n")[:-2],
    ],
    ids=["plain", "from Windows", "spaced"],
)
def test_the_first_rule_that_fits_and_is_offered_wins(load, text):
    library = load(text)
    chosen = [library.choose(Func.AllReduce, size) for size in (99, 100, 200, 201)]
    assert chosen == [DEFAULT, ("TREE", "LL", 2), ("TREE", "LL", 2), DEFAULT]
    assert library.choose(Func.AllGather, 1 << 40) == ("RING", "LL", 8)
    assert library.choose(Func.Broadcast, 100) == DEFAULT
    assert load(text, nodes=1).choose(Func.AllReduce, 100) == DEFAULT
    assert load(text, nranks=8).choose(Func.AllGather, 100) == DEFAULT
    assert library.plugin.destroy(library.context) == 0


@pytest.mark.parametrize(
    "text",
    [
        None,
        "allreduce,0,9,tree,ll\n",
        "allreduce,0,9,trees,ll,-1,-1,-1\n",
        "allreduce,0,9,tree,ll,-1,-1,4x\n",
    ],
)
def test_a_missing_or_damaged_file_fails_the_communicator(load, text):
    library = load(text)
    assert (library.status != 0, library.context.value) == (True, None)
    assert ("is not a rule" if text else "cannot open") in library.take_log()


def test_the_interface_of_nccl_2_22_has_one_argument_less(load, plugin):
    library, costs, channels = load(RULES), (ctypes.c_float * 18)(*[9] * 18), ctypes.c_int(0)
    kinds = [
        ctypes.c_void_p,
        ctypes.c_int,
        ctypes.c_size_t,
        ctypes.c_int,
        ctypes.c_void_p,
        *[ctypes.c_int] * 2,
    ]
    functions = (ctypes.c_void_p * 4).in_dll(ctypes.CDLL(plugin), "ncclTunerPlugin_v3")
    choose = ctypes.CFUNCTYPE(ctypes.c_int, *kinds, ctypes.POINTER(ctypes.c_int))(functions[2])
    costs[4 * 3 + 2] = -1  # NVLS is not offered
    assert choose(library.context, Func.AllReduce, 150, 1, costs, 6, 3, channels) == 0
    assert (list(costs).index(0), channels.value) == (0, 2)


CHOICES = {
    (Func.AllReduce, 1 << 18): Choice("tree", "ll"),
    (Func.AllReduce, 1 << 22): Choice("tree", "simple", 1),
    (Func.AllGather, 1 << 19): Choice("ring", "ll", 1),
    (Func.ReduceScatter, 1 << 19): Choice("nvls", "simple"),  # the library does not offer this one
}


def assert_obeyed(options):
    rows = [
        {
            "rank": rank,
            "func": func.name,
            "count": size // (4 if func == Func.AllReduce else 8),
            "datatype": "float32",
        }
        for rank in range(2)
        for func, size in CHOICES
    ]
    plan = rayreplay.load(pa.Table.from_pylist(rows))._plan
    kinds = find_kinds(plan, make_result(plan))
    for kind in kinds:
        kind.time_us = 1e6  # so that each is repeated only a few times
    wanted = {kind: CHOICES[kind.func, kind.max_bytes] for kind in kinds}
    with TrialRunner(options) as runner:
        runner.reserve(plan)
        with NodeFolder(runner.nodes, 60) as folder:
            timer = KindTimer(runner, folder, plan, kinds)
            timer.read_defaults()
            timer.tuner = {"NCCL_TUNER_PLUGIN": folder.write("plugin.so", folder.compile(PLUGIN_SOURCE))}
            times = timer.measure(wanted)
    assert runner.failure is None
    # The library's own choice depends on the hardware, so one of these may happen to be its default.
    assert sum(timer.defaults[kind].shows(choice) for kind, choice in wanted.items()) <= 1
    assert {wanted[kind].algorithm == "nvls" for kind in times} == {False}
    assert (len(times), [why[:8] for why in timer.rejected.values()]) == (3, ["not used"])
    assert not os.path.exists(timer.tuner["NCCL_TUNER_PLUGIN"])


@pytest.mark.ray
def test_on_ray_the_file_and_the_plugin_reach_the_ranks(monkeypatch):
    with LocalCluster(arguments=lambda cluster: ["--num-gpus=2"]) as cluster:
        cluster.point_at(monkeypatch)
        # The stand-in's data needs the rendezvous, which one node of GPUs has only with this barrier.
        assert_obeyed(Options(backend="gpu", barrier="ray", env=fault("tunable")))


@needs_gpu
@pytest.mark.ray
def test_the_real_library_obeys_the_file():
    assert_obeyed(Options(share_gpu=True))
