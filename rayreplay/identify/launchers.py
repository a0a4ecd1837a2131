"""What one attempt shows about a torchrun holds for its other attempts too.

    W1227 11:40:18 753 api.py:986] failed (exitcode: -11) local_rank: 1 (pid: 640)     the first attempt
    W1227 11:40:29 753 api.py:986] failed (exitcode: -11) local_rank: 1 (pid: 659)     the last
      host : node12    rank : 3 (local_rank: 1)    exitcode : -11 (pid: 659)

torchrun prints hosts and ranks only when it gives up. Its own pid, 753, ties the first failure to them.
"""

import pyarrow as pa

from rayreplay.columns.tables import text_in
from rayreplay.identify.directory import sole_values
from rayreplay.identify.subjects import Subject, read_subjects
from rayreplay.model.events import EventKind


def place_by_other_attempts(subjects: list[Subject], all_events: pa.Table) -> None:
    """Fills in the host and rank of the workers that a torchrun reports without a summary."""
    summarised = {one.pid for one in subjects if one.source == "torchrun" and one.rank is not None}
    unplaced = [one for one in subjects if one.launcher_pid and one.pid and one.pid not in summarised]
    if not any(one.local_rank is not None for one in unplaced):
        return
    _, exits = read_subjects(all_events.filter(text_in(all_events, "kind", EventKind.WORKER_EXIT.value)))
    place_of_worker = sole_values(
        ((one.file, one.label, one.pid), (one.host, one.rank - one.local_rank))
        for one in exits
        if one.host and one.rank is not None and one.local_rank is not None
    )
    place_of_launcher = sole_values(
        ((one.file, one.label, one.launcher_pid), place_of_worker.get((one.file, one.label, one.pid)))
        for one in exits
    )
    for subject in unplaced:
        if place := place_of_launcher.get((subject.file, subject.label, subject.launcher_pid)):
            subject.host = subject.host or place[0]
            if subject.rank is None and subject.local_rank is not None:
                subject.rank = place[1] + subject.local_rank
