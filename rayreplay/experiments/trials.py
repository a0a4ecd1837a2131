"""Runs many replays on one reservation. Each is a trial, and a hang or a crash is a result like any other.

results = []
with TrialRunner(options) as runner:
    runner.reserve(plan)
    for algorithm in ("Ring", "Tree"):
        changed = options.updated({"env": {**options.env, "NCCL_ALGO": algorithm}})
        results.append(runner.run(Trial(plan, changed)))
if runner.failure:
    ...  # Ctrl-C or a lost node ended the loop early. `results` holds the trials that had finished.
"""

import concurrent.futures
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from typing_extensions import Self

from rayreplay.cluster.engine import Engine, ReplayState
from rayreplay.cluster.environment import library_settings
from rayreplay.cluster.layout import wanted_layout
from rayreplay.cluster.progress import Progress
from rayreplay.cluster.reservation import HeldNode, Reservation
from rayreplay.cluster.watchdog import SetupTimeout
from rayreplay.errors import InputError, RayReplayError, ReplayError
from rayreplay.experiments.resume import stored_options
from rayreplay.findings import Finding
from rayreplay.model.options import OPTIONS, Options
from rayreplay.model.plan import Plan
from rayreplay.rank.contract import Settings
from rayreplay.results.result import RunResult
from rayreplay.results.writer import ResultWriter, new_run_info
from rayreplay.units import first_few

TrialStatus = Literal["passed", "wrong_data", "hung", "crashed", "error", "node_lost"]
"""`error` means that the library or Ray returned one, for example because it refused a setting."""


@dataclass(frozen=True)
class Trial:
    plan: Plan
    """From `apply_options`."""
    options: Options
    """The runner's options, with changes such as `env`, `library`, `repeat` or `timeout`."""
    nodes: tuple[int, ...] | None = None
    """Positions in `TrialRunner.nodes`. By default all, and each rank gets the same node in every trial."""
    gpus: tuple[int, ...] = ()
    """Use only these GPUs of each node."""
    burst: int = 1
    """In lockstep without validation: issue each call this often back to back, and report the mean."""
    log_rank: int = 0
    """The rank whose library log the result holds."""


@dataclass(frozen=True, kw_only=True)
class TrialResult:
    status: TrialStatus
    message: str
    """What went wrong. Empty if the trial passed."""
    result: RunResult
    """The calls that finished, and the findings, as `run` would have stored them."""
    library_log: str = ""
    """What the library logged on the trial's `log_rank` during it, if the trial ran to its end.

    `env={"NCCL_DEBUG_SUBSYS": "INIT,TUNING"}` says what is logged. Without NCCL_DEBUG nothing is printed.
    """
    lost_nodes: tuple[str, ...] = ()
    """Ray's ids."""
    error: RayReplayError | None = None
    """What ended the trial early, unless it hung in a call."""


class TrialRunner:
    """Holds nodes from `reserve` to the end of the `with` block, and runs trials on them.

    Once a trial has finished, Ctrl-C and rayreplay's own errors end the block without being raised, so that
    the caller can report what it has measured. `failure` then holds the exception.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self.progress = Progress(options.progress)
        """For the experiment's own lines. The trials themselves print nothing."""
        self.failure: BaseException | None = None
        self._reservation = Reservation(options, self.progress)
        self._kept: tuple[tuple[Any, ...], Engine] | None = None
        self._has_results = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        with self._reservation:
            self._stop_kept_ranks()
        if self._has_results and isinstance(error, KeyboardInterrupt | RayReplayError):
            self.failure = error
        return self.failure is not None

    @property
    def nodes(self) -> list[HeldNode]:
        """The nodes that are held, sorted by host name."""
        return self._reservation.nodes

    @property
    def backend(self) -> str:
        """`gpu` or `cpu`, once nodes are held."""
        return self._reservation.backend

    def reserve(self, plan: Plan) -> None:
        """Hold the nodes that this plan needs. A plan with fewer ranks can run on them too."""
        per_node, share_gpu = self.options.gpus_per_node, self.options.share_gpu
        self._reservation.acquire(wanted_layout(plan.ranks, per_node=per_node, share_gpu=share_gpu))

    def reserve_all(self, *, least_nodes: int) -> None:
        """Hold every node that `--nodes` and `--exclude` allow. See `Reservation.acquire_all`."""
        self._reservation.acquire_all(least_nodes=least_nodes)

    def run(self, trial: Trial, *, keep_ranks: bool = False) -> TrialResult:
        """Run one trial, on fresh ranks unless the previous trial kept its own and they suit this one.

        A lost node raises `ReplayError`, since it says nothing about the trial and later ones would fail too.
        Options that the ranks cannot use raise `InputError`.
        """
        fixed = [getattr(trial.options, name) for name, option in OPTIONS.items() if option.fixed]
        key = (trial.nodes, trial.gpus, *fixed)
        if self._kept is None or self._kept[0] != key:
            self._stop_kept_ranks()
            self._kept = key, self._engine(trial)
        result = _run_trial(self._kept[1], trial)
        if not keep_ranks:
            self._stop_kept_ranks()
        if isinstance(result.error, InputError):
            raise result.error
        if result.lost_nodes:
            hosts = [node.host for node in self.nodes if node.node_id in result.lost_nodes]
            raise ReplayError(f"a node was lost: {first_few(hosts, 4)}")
        self._has_results = True
        return result

    def run_side_by_side(
        self, trials: Sequence[Trial], on_result: Callable[[int, TrialResult], None]
    ) -> None:
        """Run trials that share no GPU at the same time, each on fresh ranks.

        `on_result` gets each trial's position and result as soon as it ends, in the caller's thread.
        """
        self._stop_kept_ranks()
        engines = [self._engine(trial) for trial in trials]

        def run(position: int) -> TrialResult:
            with engines[position] as engine:
                return _run_trial(engine, trials[position])

        with concurrent.futures.ThreadPoolExecutor(max(len(trials), 1), "trial") as threads:
            try:
                running = {threads.submit(run, position): position for position in range(len(trials))}
                for ended in concurrent.futures.as_completed(running):
                    on_result(running[ended], ended.result())
                    self._has_results = True
            finally:
                for engine in engines:
                    engine.interrupt()

    def _engine(self, trial: Trial) -> Engine:
        options = dataclasses.replace(trial.options, max_restarts=0)
        return Engine(options, Progress(shown=False), self._reservation, trial.nodes, trial.gpus)

    def _stop_kept_ranks(self) -> None:
        kept, self._kept = self._kept, None
        if kept:
            kept[1].close()


def _run_trial(engine: Engine, trial: Trial) -> TrialResult:
    rows: list[Any] = []
    settings = Settings(**vars(trial.options), burst=trial.burst)
    replay = ReplayState(trial.plan, settings, on_rows=rows.append)
    hangs: list[Finding] = []
    error: RayReplayError | None = None
    log = ""
    try:
        hangs = engine.run(replay)
        log = engine.library_log(trial.log_rank)
    except RayReplayError as raised:
        error = raised
    crashes, lost_nodes = [crash.finding for crash in engine.crashes], tuple(engine.lost_nodes)
    engine.crashes.clear()

    env = {**trial.options.env, **library_settings(engine.variables)}
    info = dataclasses.replace(
        new_run_info(trial.plan, engine.describe(), trial.options.mode),
        options=stored_options(dataclasses.replace(trial.options, env=env)),
        setup_s=replay.setup_s,
        execution_s=replay.execution_s,
        error=None if error is None else _without_restart_advice(error),
    )
    writer = ResultWriter(trial.plan, info, out=None)
    for table in rows:
        writer.append(table)
    result = writer.finish([*crashes, *hangs], complete=not (error or hangs))

    status: TrialStatus
    if lost_nodes:
        status, message = "node_lost", info.error
    elif crashes:
        status, message = "crashed", crashes[0].message
    elif hangs:
        status, message = "hung", hangs[0].message
    elif error:
        status, message = "hung" if isinstance(error, SetupTimeout) else "error", info.error
    elif result.failed:
        status, message = (
            "wrong_data",
            next(one.message for one in result.findings if one.kind == "wrong_data"),
        )
    else:
        status, message = "passed", ""
    return TrialResult(
        status=status,
        message=message or "",
        result=result,
        library_log=log,
        lost_nodes=lost_nodes,
        error=error,
    )


def _without_restart_advice(error: RayReplayError) -> str:
    """A trial is never restarted, so the engine's last line about `--max-restarts` does not apply."""
    return str(error).partition("\nGave up after")[0]
