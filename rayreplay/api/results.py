"""`Results`, `load_results`, `compare`, and the `Comparison` that it returns."""

import os
from functools import cached_property
from typing import TYPE_CHECKING

import pyarrow as pa

from rayreplay.api.findings import Findings
from rayreplay.api.profile import Profile, profile
from rayreplay.api.trace import Trace
from rayreplay.errors import InputError
from rayreplay.findings import Finding
from rayreplay.model.run_info import StepTime
from rayreplay.report import comparison as comparison_report
from rayreplay.report import overview
from rayreplay.report import recording_comparison as recording_report
from rayreplay.report.notebook import findings_html, paragraph_html, text_table_html
from rayreplay.results import files
from rayreplay.results.comparison import Change, RunComparison, compare_runs
from rayreplay.results.folder import Folder, path_text
from rayreplay.results.recordings import Recorded, RecordingComparison, compare_recordings
from rayreplay.results.result import RunResult
from rayreplay.results.stragglers import Stragglers, find_stragglers
from rayreplay.results.tables import per_call
from rayreplay.results.writer import default_folder

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Path = str | os.PathLike[str]
_MAX_ROWS = 10


class Results:
    """What a replay measured and found. `replay`, `Session.replay` and `load_results` make one."""

    def __init__(self, result: RunResult) -> None:
        self._result = result

    @property
    def calls(self) -> pa.Table:
        """A row for each group call and repetition. Its `time_us` is the longest among its ranks."""
        return self._result.calls

    @property
    def ranks(self) -> pa.Table:
        """A row for each rank of each row of `calls`."""
        return self._result.ranks

    @cached_property
    def statistics(self) -> pa.Table:
        """A row for each group call: median, p95, p99 and spread over its repetitions."""
        return per_call(self.calls)

    @property
    def step(self) -> StepTime | None:
        """In paced mode, the step's `replayed_us` and `recorded_us`, and the number of whole `steps`."""
        return self._result.info.step

    @property
    def ok(self) -> bool:
        """The replay finished with no crash, no wrong data and, if it was `strict`, with nothing skipped."""
        return self._result.ok

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The trace's findings and the replay's own, errors first."""
        return Findings(self._result.findings)

    @property
    def slow_ranks(self) -> tuple[int, ...]:
        """Ranks that the others consistently waited for, the latest first."""
        return tuple(slow.rank for slow in self._stragglers.ranks)

    @cached_property
    def _stragglers(self) -> Stragglers:
        return find_stragglers(self._result)

    def save(self, out: Path | None = None) -> str:
        """Write the files to a folder or URI (by default a new, time-stamped folder), and return its name.

        Raises `InputError` rather than overwrite other results.
        """
        folder = Folder(default_folder() if out is None else out)
        with folder.claimed():
            files.begin(folder, self._result)
            files.end(folder, self._result)
        return folder.location

    def save_html(self, file: Path) -> None:
        """Write the page of `rayreplay report --html`."""
        from rayreplay.report.page import write_page

        write_page(self._result, file)

    def plot_costs(self) -> "Figure":
        """Where the time goes, by collective and size."""
        return self._plot("costs")

    def plot_bandwidth(self) -> "Figure":
        """Bus bandwidth against size, for each collective."""
        return self._plot("bandwidth")

    def plot_timeline(self) -> "Figure":
        """What each rank was doing in the first repetition."""
        return self._plot("timeline")

    def plot_traffic(self) -> "Figure":
        """Bytes from each rank to each other rank."""
        return self._plot("traffic")

    def plot_lateness(self) -> "Figure":
        """How long the others typically waited for each rank."""
        return self._plot("lateness")

    def _plot(self, name: str) -> "Figure":
        # Imported here because matplotlib takes longer to load than many replays take to run.
        from rayreplay.report.plots import PLOTS

        return PLOTS[name](self._result)

    def __repr__(self) -> str:
        _, title, sentence = overview.status_line(self._result)
        return f"<Results: {title}. {sentence}>"

    def _repr_html_(self) -> str:
        result = self._result
        level, title, sentence = overview.status_line(result)
        notes = [overview.step_line(result), result.info.caveat, *overview.event_lines(result)]
        notes.append(overview.locate_hint(result))
        if self._stragglers.ranks:
            notes += overview.straggler_lines(result, self._stragglers)
        parts = [
            paragraph_html(f"{sentence} {overview.headline(result)}.", f"{title}:", level),
            findings_html(result.findings),
            text_table_html(overview.size_table(result, _MAX_ROWS)),
            *(paragraph_html(note) for note in notes if note),
        ]
        return f"<div>{''.join(parts)}</div>"


Comparable = Results | Profile | Trace | Path


class Comparison:
    """B against the reference A. A positive percentage means that B takes longer."""

    def __init__(self, comparison: RunComparison | RecordingComparison, fail_over: float = 0.0) -> None:
        self._comparison = comparison
        self._fail_over = fail_over

    @property
    def verdict(self) -> str:
        """What B is: `slower`, `faster`, `no detectable change`, or `inconclusive` (repeat more)."""
        return self._comparison.total.conclusion

    @property
    def change_pct(self) -> float:
        """How much more time the whole trace takes in B than in A. For recordings, a step."""
        return self._comparison.total.change_pct

    @property
    def interval_pct(self) -> tuple[float, float]:
        """The 95% confidence interval of `change_pct`, drift between runs included."""
        return self._comparison.total.low_pct, self._comparison.total.high_pct

    @property
    def rows(self) -> pa.Table:
        """The same figures by collective, size, type and communicator."""
        return self._comparison.rows

    @property
    def change_in(self) -> str | None:
        """For recordings that differ: `transfers`, `waiting` or `between` (the calls). Otherwise None."""
        return self._comparison.change_in if isinstance(self._comparison, RecordingComparison) else None

    @property
    def parts(self) -> dict[str, tuple[float | None, float | None]]:
        """For recordings: a step's microseconds in each of those three, in A and in B, or None if unknown."""
        return self._comparison.parts if isinstance(self._comparison, RecordingComparison) else {}

    @property
    def step(self) -> Change | None:
        """For paced replays of one trace: the step's `a_us`, `b_us`, `change_pct`, `low_pct`, `high_pct`."""
        return self._comparison.step if isinstance(self._comparison, RunComparison) else None

    @property
    def rounds(self) -> int | None:
        """How many rounds `ab` timed. None from `compare`."""
        return self._comparison.rounds if isinstance(self._comparison, RunComparison) else None

    @property
    def differences(self) -> dict[str, tuple[str | None, str | None]]:
        """The library, settings and nodes that differed, each with its value in A and in B."""
        found = self._comparison.differences if isinstance(self._comparison, RunComparison) else []
        return {what: (a, b) for what, a, b in found}

    @property
    def warnings(self) -> tuple[str, ...]:
        """Reasons to read the verdict with care, such as different traces."""
        return tuple(self._comparison.warnings)

    def regressed(self, *, fail_over: float | None = None) -> bool:
        """B is detectably slower, by over `fail_over` percent; or it alone hung, failed or was wrong."""
        return self._comparison.regressed(self._fail_over if fail_over is None else fail_over)

    def __repr__(self) -> str:
        if isinstance(self._comparison, RecordingComparison):
            (_, title, sentence), marks = recording_report.status_line(self._comparison), ""
        else:
            _, title, sentence = comparison_report.status_line(self._comparison)
            marks = "" if self._comparison.same_trace else " of different traces"
        return f"<Comparison{marks}, A the first argument and B the second. {title}: {sentence}>"

    def _repr_html_(self) -> str:
        if isinstance(self._comparison, RecordingComparison):
            return recording_report.comparison_html(self._comparison)
        return comparison_report.comparison_html(self._comparison)


def load_results(folder: Path) -> Results:
    """Read a result folder or URI, also one whose replay was cut off or is still running."""
    return Results(files.load(folder))


def compare(a: Comparable, b: Comparable, /, *, drift: float | None = None) -> Comparison:
    """Judge `b` against the reference `a`: `compare(before, after)`, as in `rayreplay compare A B`.

    Each is a replay's results, or a recording of a job as `profile` takes it.
    `drift` is the percentage by which equal runs may differ: 5 by default, and 50 if either run used
    the cpu backend or shared a GPU. Raises `InputError` if the runs have no call in common.
    """
    first, second = _results_or_recording(a), _results_or_recording(b)
    if isinstance(first, RunResult) and isinstance(second, RunResult):
        return Comparison(compare_runs(first, second, drift))
    return Comparison(compare_recordings(first, second, drift))


def _results_or_recording(source: Comparable) -> Recorded:
    if isinstance(source, Results):
        return source._result
    if isinstance(source, Profile | Trace):
        return (source if isinstance(source, Profile) else profile(source))._profile
    if files.holds_results(path := path_text(source)):
        return files.load(path)
    try:
        return profile(path)._profile
    except InputError as error:
        raise InputError(
            f"{path} holds no results of a replay, and no recording to compare: {error}"
        ) from None
