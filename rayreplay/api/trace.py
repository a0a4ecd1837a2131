"""`load`, and the `Trace` that it returns."""

import os
import pathlib
from collections.abc import Callable, Iterable
from dataclasses import replace

import pyarrow as pa

from rayreplay.api.findings import Findings
from rayreplay.api.reading import progress_bar, workers_at
from rayreplay.diagnose.plan import build_plan, verdict_on
from rayreplay.errors import InputError
from rayreplay.findings import Finding
from rayreplay.identify import Runs
from rayreplay.match.loops import NeedsAllCalls
from rayreplay.model.job import Job
from rayreplay.model.logs import ParsedLogs, detail_of_times
from rayreplay.model.plan import Plan
from rayreplay.model.verdict import Verdict
from rayreplay.readers.read import read
from rayreplay.readers.stored.table import from_table
from rayreplay.readers.workers import ShowProgress, Workers
from rayreplay.report.diagnosis import headline
from rayreplay.units import plural

Path = str | os.PathLike[str]


class Trace:
    """A job's calls, matched across its ranks. `rayreplay.load` makes one."""

    def __init__(
        self,
        plan: Plan,
        inputs: tuple[str, ...] = (),
        job: Job | None = None,
        run: int | None = None,
        unabridged: Callable[[], ParsedLogs] | None = None,
    ) -> None:
        self._summary = plan
        """Enough for the verdict and the totals. It is abridged until someone asks for `_plan`."""
        self._job = job
        self._run = run
        self._inputs = inputs
        self._unabridged = unabridged

    @property
    def _plan(self) -> Plan:
        self._read_all_calls()
        return self._summary

    def _read_all_calls(self) -> None:
        if self._unabridged:
            with progress_bar() as show:
                whole = _trace_of_run(self._unabridged(), self._inputs, self._run, show)
            self._summary, self._job, self._unabridged = whole._summary, whole._job, None

    @property
    def tasks(self) -> pa.Table:
        """A row for each call on each rank. `load` takes an edited copy."""
        return self._plan.tasks

    @property
    def communicators(self) -> pa.Table:
        """A row for each communicator that has a call."""
        return self._summary.communicators

    @property
    def group_calls(self) -> pa.Table:
        """A row for each set of tasks that have to be in flight together, in the order of a replay."""
        return self._plan.group_calls

    @property
    def findings(self) -> tuple[Finding, ...]:
        """What is wrong or was assumed, root causes first."""
        return Findings(self._summary.findings)

    @property
    def verdict(self) -> Verdict:
        """How the run ended, who is at fault, and what to do."""
        return self._summary.verdict

    @property
    def runs(self) -> tuple[Verdict, ...]:
        """The verdict on each run in the input. A job that was restarted twice has three."""
        return self._summary.runs

    @property
    def events(self) -> pa.Table:
        """A row for each thing that the run printed besides its calls, such as an error or a timeout."""
        return self._summary.events

    def save(self, file: Path, *, force: bool = False) -> None:
        """Write `NAME.parquet` or `NAME.log` as `rayreplay convert` does. `force` replaces an existing file.

        To keep an edited table of tasks: `rayreplay.load(table).save("edited.parquet")`.
        """
        # Imported here because `check` does not need it.
        from rayreplay.api.convert import write_job

        self._read_all_calls()
        job = self._job or Runs(from_table(self.tasks)).job(None)
        write_job(job, pathlib.Path(file), self._inputs, force=force)

    def __repr__(self) -> str:
        return f"<Trace: {headline(self._summary)}; {plural(len(self.findings), 'finding')}>"

    def _repr_html_(self) -> str:
        # Imported here because `check` does not need it.
        from rayreplay.report.notebook import findings_html, table_html

        columns = ["call", "name", "comm", "nranks", "count", "datatype", "op", "size_bytes", "skipped"]
        calls = table_html(self.group_calls.select(columns))
        return f"<div><p><b>Trace</b>: {headline(self._plan)}</p>{findings_html(self.findings)}{calls}</div>"


def load(
    source: Path | Iterable[Path] | pa.Table, *more: Path, run: int | None = None, address: str | None = None
) -> Trace:
    """Read a trace, match its calls across ranks and diagnose it. Needs neither Ray nor a GPU.

    `source` and `more` are files, folders or globs, whose format is recognised from the content.
    `source` may also be a list of those, or a table of tasks (Arrow, pandas or Polars).
    `run` picks one of several runs in the same input.
    `address` names a Ray cluster whose nodes parse the files, in place of this machine's cores.

    Raises `InputError` if the input cannot be used. Faults of the job are `findings`, not errors.
    """
    inputs = input_paths(source, more)
    with progress_bar() as show:
        workers = workers_at(address, show)
        return _trace_of_run(read_source(source, inputs, workers, abridge=True), inputs, run, show)


def input_paths(source: Path | Iterable[Path] | pa.Table, more: tuple[Path, ...]) -> tuple[str, ...]:
    """The paths among the arguments of `load`. A table has none."""
    if hasattr(source, "__arrow_c_stream__"):
        if more:
            raise InputError("a table of tasks cannot be loaded together with other inputs")
        return ()
    listed = isinstance(source, Iterable) and not isinstance(source, str | bytes | dict)
    paths = [*(source if listed else [source]), *more]  # type: ignore[misc]
    if not paths:
        raise InputError("nothing to load: the list of inputs is empty")
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"cannot load a {type(path).__name__}: give paths, or one table of tasks")
    return tuple(os.fspath(path) for path in paths)


def read_source(
    source: object,
    paths: tuple[str, ...],
    workers: Workers,
    *,
    for_times: bool = False,
    abridge: bool = False,
) -> ParsedLogs:
    """`paths` is what `input_paths` gave."""
    return read(paths, workers, for_times=for_times, abridge=abridge) if paths else _read_table(source)


def _trace_of_run(
    logs: ParsedLogs, inputs: tuple[str, ...], run: int | None, show: ShowProgress = lambda *_: None
) -> Trace:
    """One run, by default the last. Its plan has a verdict on each of the others too."""
    show("Finding ranks and communicators", 0, None)
    pa.default_memory_pool().release_unused()  # Python's own objects cannot reuse what the arrays have freed
    runs, unabridged = Runs(logs), logs.unabridged
    if unabridged and len(runs) > 1:  # the list of runs counts their calls
        return _trace_of_run(unabridged(), inputs, run, show)
    chosen = len(runs) if run is None else run
    others = {number: verdict_on(runs.job(number)) for number in range(1, len(runs) + 1) if number != chosen}
    job = runs.job(run)
    # The calls may have come from a log without timestamps, although the profiles beside it have times.
    better_times = not detail_of_times(job.tasks) and detail_of_times(logs.calls)
    timed_job = runs.job(run, for_times=True) if better_times else job
    runs.close()
    del logs, runs  # they would add to the peak memory
    pa.default_memory_pool().release_unused()
    show("Matching and diagnosing", 0, None)
    try:
        plan = build_plan(job)
    except NeedsAllCalls:
        assert unabridged
        return _trace_of_run(unabridged(), inputs, run, show)
    if detail_of_times(timed_job.tasks):
        # Imported here because most logs have no times.
        from rayreplay.report.profile_findings import straggler_note

        note = straggler_note(plan if timed_job is job else build_plan(timed_job))
        first_note = sum(finding.severity != "note" for finding in plan.findings)
        plan = replace(plan, findings=(*plan.findings[:first_note], *note, *plan.findings[first_note:]))
    numbered = sorted((others | {chosen: plan.verdict}).items())
    verdicts = tuple(replace(verdict, run=number) for number, verdict in numbered)
    return Trace(replace(plan, verdict=verdicts[chosen - 1], runs=verdicts), inputs, job, run, unabridged)


def _read_table(source: object) -> ParsedLogs:
    try:
        table = pa.table(source)
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise InputError(f"the table of tasks cannot be converted to Arrow: {error}") from None
    return from_table(table)
