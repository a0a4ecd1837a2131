"""RCCL's recorder, in both binary layouts and as text. The files are built from the layout."""

import pytest

from rayreplay.api.trace import load
from rayreplay.errors import InputError
from tests.jobs import (
    FAULTS,
    FORMS,
    Process,
    assert_same_group_calls,
    assert_same_tasks,
    errors,
    generate,
    job_processes,
    plant,
    random_job,
    rules,
    wording,
)

WORLD = 0x1000
every_form = pytest.mark.parametrize("form", FORMS)


@pytest.fixture
def pair():
    processes = [Process(41), Process(40)]
    for rank, process in enumerate(processes):
        process.init(WORLD, rank, 2, device=rank)
    return processes


def loaded(folder, processes, form):
    for process in processes:
        process.write(folder, form)
    return load(folder)


def rows(trace, *names, rank=0):
    return [tuple(task[name] for name in names) for task in trace.tasks.to_pylist() if task["rank"] == rank]


def test_the_test_files_have_the_sizes_of_rccl_s_struct(tmp_path, pair):
    assert [pair[0].write(tmp_path, form).stat().st_size for form in ("older", "newer")] == [2 * 152, 2 * 160]


@pytest.mark.parametrize("seed", range(9))
def test_generated_jobs_read_back_with_their_splits_and_groups(tmp_path, seed):
    job = random_job(seed, native=seed % 2 == 0, alike=seed > 3)
    trace = loaded(tmp_path, job_processes(job), FORMS[seed % 3])
    assert_same_tasks(trace, job)
    assert_same_group_calls(trace, job)
    assert errors(trace) == []


@pytest.mark.parametrize(("kind", "form"), [*zip(FAULTS, FORMS, strict=True)])
def test_planted_faults_are_found(tmp_path, kind, form):
    job = plant(generate(1, data=3, tensor=2), kind, 1)
    assert errors(loaded(tmp_path, job_processes(job), form))[0] == (kind, (job.fault.culprit,))


@every_form
def test_all_to_all_v_keeps_counts_and_displacements(tmp_path, pair, form):
    arrays = [((1, 2), (0, 5), (1, 3), (9, 0)), ((3, 0), (0, 3), (2, 0), (4, 0))]
    for process, array in zip(pair, arrays, strict=True):
        process.add("CommInitAll", root=3, send=0x10, array=[(0, 1, 2)])
        for _ in range(70):
            process.call("AllReduce", WORLD, 8)
        process.call("AllToAllv", WORLD, 0, array=array)
        process.call("AllGather", WORLD, 4)
    trace = loaded(tmp_path, pair, form)
    names = ("func", "count", "send_counts", "send_displs", "recv_counts", "recv_displs")
    assert rows(trace, *names)[70:] == [
        ("AllToAllv", 4, [1, 2], [0, 5], [1, 3], [9, 0]),
        ("AllGather", 4, None, None, None, None),
    ]
    assert rows(trace, "host", "pid", "op_count")[0] == ("node1.example", 41, 0x1F)
    assert not trace.findings


@every_form
def test_groups_are_the_true_ones(tmp_path, pair, form):
    for rank, process in enumerate(pair):
        for name in ("GroupStart", "Send", "GroupStart", "Recv", "GroupEnd", "Send", "Recv", "GroupEnd"):
            process.add(name) if "Group" in name else process.call(name, WORLD, 8, root=1 - rank)
        process.add("GroupStart")
        process.call("AllReduce", WORLD, 99)
        process.add("GroupSimulatedEnd")
        process.call("Send", WORLD, 4, root=1 - rank)
        process.call("Recv", WORLD, 4, root=1 - rank)
    trace = loaded(tmp_path, pair, form)
    assert rows(trace, "group", "count") == [(0, 8)] * 4 + [(1, 4), (2, 4)]
    assert rows(trace, "grouped") == [(True,)] * 4 + [(False,)] * 2
    assert [kind for kind, _ in errors(trace)] == ["deadlock"]
    assert "simulated-group" in rules(trace)


@every_form
def test_threads_of_one_process_are_ranks_with_groups_of_their_own(tmp_path, form):
    process = Process(50)
    for rank in range(2):
        process.init(WORLD + rank, rank, 2, device=rank)
    for name in ("GroupStart", "Send", "Recv", "GroupEnd"):
        for rank in range(2):
            who = {"tid": 60 + rank, "device": rank, "task": int(name == "Recv")}
            process.add(name, **who) if "Group" in name else process.call(
                name, WORLD + rank, 8, root=1 - rank, **who
            )
    trace = loaded(tmp_path, [process], form)
    assert (errors(trace), len(trace.group_calls), trace.tasks["rank"].to_pylist()) == ([], 1, [0, 0, 1, 1])


@every_form
def test_each_launch_of_a_graph_repeats_its_calls(tmp_path, pair, form):
    for rank, process in enumerate(pair):
        body = [("AllReduce", 1, {}), ("AllToAllv", 0, {"array": [(2, 2), (0, 2)] * 2}), ("AllGather", 3, {})]
        process.add("GroupStart")
        for name, count, more in body:
            process.call(name, WORLD, count, captured=1, graph=5, **more)
        process.add("GroupEnd")
        process.call("AllReduce", WORLD, 77, captured=1, graph=6)
        for count in (10, 20):
            process.call("Reduce", WORLD, count)
            # A launch writes no splits, from another thread, in an order that differs between ranks.
            for name, count, _ in body[:: 1 - 2 * rank]:
                process.call(name, WORLD, count, graph=5, tid=99)
    trace = loaded(tmp_path, pair, form)
    assert rows(trace, "group", "count", rank=1) == [
        *[(0, 10), (1, 1), (1, 4), (1, 3)],
        *[(2, 20), (3, 1), (3, 4), (3, 3)],
    ]
    assert errors(trace) == [] and "unlaunched-graph" in rules(trace)


def test_a_call_has_the_time_of_its_record_or_of_its_graph_s_launch(tmp_path):
    process = Process(50)
    process.init(WORLD, 0, 1)
    process.call("AllReduce", WORLD, 1)
    process.call("AllReduce", WORLD, 2, captured=1, graph=5)
    process.call("AllReduce", WORLD, 2, graph=5)
    path = process.write(tmp_path, "text")
    before, _, after = path.read_text().rpartition("1700000000000.25")
    path.write_text(f"{before}1700000000009.5{after}")
    assert rows(load(path), "time_us", "state") == [(17e14 + 250, None), (17e14 + 9500, None)]
    assert rows(load(process.write(tmp_path, "newer")), "time_us")[0] == (17e14,)


@every_form
def test_calls_that_rccl_records_twice_count_once(tmp_path, pair, form):
    for process in pair:
        process.call("Bcast", WORLD, 5, send=2**41)
        process.call("Broadcast", WORLD, 5, send=2**41)
        process.call("AllGather", WORLD, 6)
        for source in (2**40, 2**42):  # the direct algorithm's exchange, then one of the program's own
            process.add("GroupStart")
            for peer in range(2):
                process.call("Send", WORLD, 6, root=peer, send=0, recv=source)
                process.call("Recv", WORLD, 6, root=peer, send=0)
            process.add("GroupEnd")
    trace = loaded(tmp_path, pair, form)
    assert trace.group_calls["name"].to_pylist() == ["Broadcast", "AllGather", "AllToAll"]
    assert rows(trace, "in_place")[0] == (True,)
    assert "direct-algorithm-messages" in rules(trace)


@pytest.mark.parametrize("form", ["newer", "text"])
def test_operators_and_bias(tmp_path, pair, form):
    for rank, process in enumerate(pair):
        for residence in (0, 1):
            process.add("RedOpCreatePreMulSum", comm=WORLD, op=2**30 + rank, root=residence)
            process.call("AllReduce", WORLD, 8, op=2**30 + rank)
        process.call("AllReduceWithBias", WORLD, 8, op=2)
    trace = loaded(tmp_path, pair, form)
    assert rows(trace, "op", "scalar_on_device") == [("premulsum", True), ("premulsum", False), ("max", None)]
    assert "bias-ignored" in rules(trace)


@every_form
def test_nested_unused_and_twin_splits_and_reused_pointers(tmp_path, form):
    processes = [Process(100 + rank) for rank in range(4)]
    for rank, process in enumerate(processes):
        process.init(WORLD, rank, 4)
        process.split(WORLD, -1 if rank else 0, 0)  # never used
        process.split(WORLD, rank // 2, 0)
        process.split(WORLD, rank % 2, 0)
        process.comms |= {0xA0: (rank % 2, 2), 0xB0: (rank // 2, 2), 0xC0: (1 - rank % 2, 2)}
        process.call("AllReduce", 0xB0, 1)
        process.call("AllGather", 0xA0, 2)
        process.split(0xA0, 0, -rank)
        process.call("Reduce", 0xC0, 3)
        process.add("CommDestroy", comm=0xA0)
        process.init(0xA0, 3 - rank, 4)  # the same pointer, and the same unique ID as the world
        process.call("Broadcast", 0xA0, 4)
    trace = loaded(tmp_path, processes, form)
    members = trace.communicators["ranks"].to_pylist()
    assert [members[comm] for (comm,) in rows(trace, "comm")] == [[0, 2], [0, 1], [1, 0], [3, 2, 1, 0]]
    assert errors(trace) == []


def test_splits_are_matched_when_some_ranks_have_no_file(tmp_path):
    job = generate(3, data=3, tensor=2)
    trace = loaded(tmp_path, job_processes(job)[:4], "newer")
    assert errors(trace) == [] and "4-5" in wording(trace, "absent-ranks")


@every_form
@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"root": 2}, "root"),
        ({"datatype": 12}, "data type"),
        ({"count": 2**63}, "count"),
        ({"nranks": 2**30}, "size"),
    ],
)
def test_absurd_values_are_refused(tmp_path, pair, form, fields, problem):
    pair[0].call("Reduce", WORLD, 8)
    pair[0].records[-1] |= fields
    with pytest.raises(InputError, match=rf"run\.41.*:[35]: .*{problem}"):
        load(pair[0].write(tmp_path, form))


def test_text_with_a_clean_ending_and_informational_lines(tmp_path, pair):
    for process in pair:
        process.call("AllReduce", WORLD, 8)
        path = process.write(tmp_path, "text")
        text = (
            path.read_text()
            .replace("acc : (nil), ", "")
            .replace("version : 1", "hostname : a.b, version : 0")
        )
        path.write_text(text + ",\n  GetAsyncError : [time : 17.500000]\n}\n")
    assert rows(load(tmp_path), "func", "line") == [("AllReduce", 5)]
