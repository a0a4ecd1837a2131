"""Logs that say less than a whole one: excerpts, quotations, and splits that print one identity."""

import pytest

import rayreplay
from tests import TRACES
from tests.log_lines import call, column, content, init, read_log


def load(folder, lines):
    (folder / "job.log").write_text("".join(lines))
    return rayreplay.load(folder / "job.log")


def errors(trace):
    return [(finding.kind, finding.culprits) for finding in trace.findings if finding.severity == "error"]


def rccl_call(rank, number, **fields):
    who, tail = f"n1:{41 + rank}:1 [{rank}]", f" task 0 globalrank {rank}"
    return call(who=who, tail=tail, op_count=number, **fields)


@pytest.mark.parametrize("case", ["all_ops", "ddp", "fsdp_tp_coll_only", "llama_fsdp"])
def test_the_end_of_a_healthy_log_blames_nobody(tmp_path, case):
    lines = (TRACES / case / "logs" / "job.log").read_text().splitlines(keepends=True)
    lines = [line for line in lines if "opCount" in line]
    for start in range(len(lines) // 2, len(lines) // 2 + 4):
        assert not errors(load(tmp_path, lines[start:]))


def test_a_few_quoted_lines_show_a_mismatch(tmp_path):
    trace = load(tmp_path, [rccl_call(rank, 26, count=8 + (rank == 2)) for rank in range(4)])
    assert errors(trace) == [("mismatch", (2,))]


@pytest.mark.parametrize("varied", [False, True])
def test_an_excerpt_still_shows_the_rank_that_stopped(tmp_path, varied):
    lines = [rccl_call(rank, n, count=1 + n * varied) for n in range(500, 600) for rank in range(4)]
    trace = load(tmp_path, lines[2:-1])
    assert errors(trace) == [("missing", (3,))]
    assert any(finding.rule == "late-start" for finding in trace.findings)


@pytest.mark.parametrize("first", [0, 1])
def test_a_log_numbered_from_0_or_1_is_no_excerpt(tmp_path, first):
    lines = [rccl_call(rank, first + n, comm=hex(16 + n)) for n in range(5) for rank in range(4)]
    assert not len(read_log(tmp_path, *lines).losses)


@pytest.mark.parametrize("space", ["\t", "\xa0"])
def test_other_kinds_of_space(tmp_path, space):
    lines = init() + call()
    assert content(read_log(tmp_path, lines.replace(" ", space))) == content(read_log(tmp_path, lines))


def test_digits_glued_to_rank_0(tmp_path):
    assert column(read_log(tmp_path, call(tail=" task 0 globalrank 012/100")).handles, "comm_rank") == [0]


def split_log(groups, fields, logged=range(4)):
    """A split of the world for each list of groups, and a call on each child."""
    lines = [init(f"n1:{41 + rank}:1 [0]", rank=rank, api="ncclCommInitRank") for rank in logged]
    for number, split in enumerate(groups, 1):
        for colour, members in enumerate(split):
            for seat, rank in enumerate(members):
                who, held = f"n1:{41 + rank}:1 [0]", {"comm": hex(number), "nranks": 2}
                text = fields.format(colour=colour)
                if rank in logged:
                    lines.append(
                        init(who, rank=seat, api="ncclCommSplit" * ("parent" in text), fields=text, **held)
                    )
                    lines.append(call(who=who, count=number, **held))
    return lines


@pytest.mark.parametrize(
    "fields", ["commId 0x9", "parent 0x55aa10 color 0 key 0 commId 0x9", "parent 0x55aa10 color 0 key 0"]
)
def test_splits_of_one_colour_that_ranks_sit_out(tmp_path, fields):
    ring = [[0, 1], [1, 2], [2, 3], [3, 0]]
    trace = load(tmp_path, split_log([[members] for members in ring], fields))
    assert sorted(column(trace.communicators, "ranks")) == ring
    assert not errors(trace)
    assert any(finding.rule == "ambiguous-split" for finding in trace.findings)


@pytest.mark.parametrize(("logged", "guessed"), [(range(4), False), ([1, 3], True)])
def test_splits_of_one_colour_are_a_guess_only_with_ranks_absent(tmp_path, logged, guessed):
    grid = [[[0, 1], [2, 3]], [[0, 2], [1, 3]]]
    trace = load(tmp_path, split_log(grid, "parent 0x55aa10 color {colour} key 0", logged))
    assert [1, 3] in column(trace.communicators, "ranks")
    assert any(finding.rule == "ambiguous-split" for finding in trace.findings) == guessed
