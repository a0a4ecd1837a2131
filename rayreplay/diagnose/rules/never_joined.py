"""`never-joined`: ranks wait to set up a communicator, and a member never arrives.

    ranks 0-2:  ncclCommInitRank ... nranks 4 ... - Init START
    rank 3:     no such line

The lines of a subgroup do not say who its missing member is. It is then among the ranks that wait nowhere.
"""

from collections.abc import Iterator

from rayreplay.diagnose.event_facts import EventFacts
from rayreplay.diagnose.hypothesis import Hypothesis, Weight
from rayreplay.diagnose.progress import RankProgress, setup_name
from rayreplay.findings import name_ranks

_USUAL_WAIT_US = 5e6
_ENDS_HERE = "The output ends in set-up. That of a job which was still starting would look the same."
_ALL_CAME = (
    "Check that all hosts can reach each other on the interface in NCCL_SOCKET_IFNAME, and run again with "
    "NCCL_DEBUG_SUBSYS=INIT,BOOTSTRAP,NET."
)


def check_events(facts: EventFacts) -> Iterator[Hypothesis]:
    failure = facts.failure
    rows = [row for row in facts.progress if row.source == "setup"]
    # After a crash, the others are left wherever they happen to be.
    if not rows or failure.first_error is not failure.timeout.first:
        return
    names = {row.communicator for row in rows}
    setups = [setup for row, setup in enumerate(facts.job.setups.to_pylist()) if setup_name(row) in names]
    found = Hypothesis("missing", "", events=[row.event.row for row in rows if row.event])
    found.assumed = [] if failure.errors else [_ENDS_HERE]
    waiting = name_ranks(row.rank for row in rows)
    absent = [rank for rank in facts.not_waiting if rank not in facts.ahead_in_calls] or facts.not_waiting
    if all(len(setup["started"]) >= setup["nranks"] for setup in setups):
        found.message = f"All members began to set up a communicator, and {waiting} never finished."
        found.cause, found.action, found.advice = "setup", "investigate", _ALL_CAME
    elif len(absent) == 1 and _has_its_output(facts, absent[0], rows):
        found.message = f"{facts.who(absent)} never joined a communicator that {waiting} began to set up."
        found.cause, found.weight, found.culprits = "stalled", Weight.ABSENCE, absent
        found.holds_if_stopped = not _stopped_at_once(facts, rows)
    else:
        found.message = f"A communicator that {waiting} began to set up lacks a member."
        found.cause, found.suspects = "stalled", absent
    yield found


def _stopped_at_once(facts: EventFacts, rows: list[RankProgress]) -> bool:
    """Whether times show that the ranks had hardly begun to wait when the job was told to stop."""
    stop, times = facts.failure.stop, [row.event.time_us for row in rows if row.event]
    starts = [time_us for time_us in times if time_us is not None]
    return bool(stop and stop.time_us is not None and starts and stop.time_us - max(starts) < _USUAL_WAIT_US)


def _has_its_output(facts: EventFacts, rank: int, rows: list[RankProgress]) -> bool:
    """Whether the rank's `Init START` would be in the input, had it printed one."""
    if rank in facts.spoke or facts.output_goes_on(rank):
        return True
    neighbours = set(facts.ranks_on(facts.host_of[rank] or ""))
    files = [row.event.file for row in rows if row.event and row.rank in neighbours]
    return len(files) > len(set(files))
