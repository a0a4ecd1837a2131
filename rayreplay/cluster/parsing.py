"""Parses the parts of an input as Ray tasks. Each task reads its part from where the input lies."""

import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, redirect_stdout
from typing import Any

import rayreplay.cluster.ray_import  # noqa: F401

# isort: split
import ray

from rayreplay.cluster.connection import Connection
from rayreplay.cluster.serialization import send_tables_without_pandas
from rayreplay.errors import InputError, ReplayError
from rayreplay.readers.workers import TRIES, ShowProgress, Workers, cores, in_order, outcome_of

_NO_CPUS_S = 600.0  # enough for an autoscaler to bring a node
_FEWEST_AHEAD, _MOST_AHEAD = 8, 512
"""Tasks beyond the cluster's CPUs wait in Ray's queue, where an autoscaler sees them."""


@ray.remote(max_retries=TRIES - 1)
def _parse_part(function: Callable[[Any], Any], part: Any) -> Any:
    send_tables_without_pandas()
    outcome = outcome_of(function, part)
    if isinstance(outcome, InputError) and str(outcome).startswith("cannot read"):
        return InputError(
            f"{outcome}, on {socket.gethostname()}. With --address every node reads the input itself: "
            "put it on a shared file system or in an object store"
        )
    return outcome


class RayWorkers(Workers):
    """Ray runs a task again if its node is lost, and also if a result is lost before it has been used."""

    def __init__(self, address: str, show: ShowProgress) -> None:
        super().__init__(show)
        self._address = address

    def __enter__(self) -> "RayWorkers":
        self.show("Connecting to Ray", 0, None)
        with ExitStack() as cleanup:
            # Ray reports a lost node on standard output, where it would spoil the JSON.
            cleanup.enter_context(redirect_stdout(sys.stderr))
            cleanup.callback(Connection.acquire(self._address, workers=cores()).release)
            self._cleanup = cleanup.pop_all()
        return self

    def _outcomes(
        self, function: Callable[[Any], Any], parts: Sequence[Any], worth: int, *, threads: bool, local: bool
    ) -> Iterator[Any]:
        if local:
            yield from super()._outcomes(function, parts, worth, threads=threads, local=local)
            return
        ahead = min(max(2 * int(ray.cluster_resources().get("CPU", 0)), _FEWEST_AHEAD), _MOST_AHEAD)
        try:
            yield from in_order(lambda part: _parse_part.remote(function, part), _fetch, parts, ahead=ahead)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or str(error).strip().partition("\n")[0]
            raise ReplayError(f"a Ray task could not read its part of the input: {cause}") from None


def _fetch(task: Any, timeout_s: float) -> Any:
    """The task's result. Ray would wait for ever on a cluster that has no node to run it."""
    deadline, without_cpus_until = time.monotonic() + timeout_s, time.monotonic() + _NO_CPUS_S
    while not ray.wait([task], timeout=1)[0]:
        if ray.cluster_resources().get("CPU"):
            without_cpus_until = time.monotonic() + _NO_CPUS_S
        if time.monotonic() > without_cpus_until:
            raise ReplayError(f"the Ray cluster has had no node with a CPU for {_NO_CPUS_S:.0f} s")
        if time.monotonic() > deadline:
            raise TimeoutError
    return ray.get(task, timeout=timeout_s)
