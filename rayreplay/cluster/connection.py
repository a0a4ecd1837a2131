"""Joining a Ray cluster, or starting a private one that stays on loopback and contacts nothing."""

import atexit
import contextlib
import logging
import os
import secrets
import shutil
import signal
import site
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import Any
from urllib.parse import urlsplit

import ray

from rayreplay.cluster import internals
from rayreplay.cluster.environment import library_settings
from rayreplay.cluster.interrupts import deferred
from rayreplay.errors import InputError, ReplayError

_KNOCK_S = 10.0
_LONGEST_TEMP_DIR = 20  # Ray puts sockets some 70 characters below it, and their paths end at 107
# It lets the processes that name the folder end first: a worker that is still starting would make it again.
_JANITOR = """
read -r _
for _ in $(seq 30); do sleep 3; grep -qsF -- "$SCRATCH" /proc/[0-9]*/cmdline || break; done
rm -rf -- "$SCRATCH"
"""


def quiet_environment(scratch: Path) -> dict[str, str]:
    """The variables under which Ray's processes contact nothing, and write only below `scratch`."""
    # A head asks the clouds' metadata services where it runs, unless its home has this file.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(scratch),
        "RAY_TMPDIR": str(scratch),
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # means loopback only, on Linux too
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_worker_niceness": "0",  # by default any other process takes the core from a rank
        # These two would move with the home.
        "CUPY_CACHE_DIR": os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache"),
        "PYTHONUSERBASE": site.getuserbase(),
    }


def make_scratch() -> Path:
    """A private folder whose path is short enough for Ray."""
    short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_DIR
    return Path(tempfile.mkdtemp(prefix="rr-", dir=None if short else "/tmp"))


class Connection:
    """This process's link to Ray. It ends when its last user lets go, unless the caller had made it."""

    _current: "Connection | None" = None

    def __init__(self) -> None:
        self._address: str | None = None  # None: the caller made the link
        self._users = 0
        self._driver: tuple[str, str] | None = None
        self._cleanup = contextlib.ExitStack()

    @classmethod
    def acquire(cls, address: str | None, *, workers: int) -> "Connection":
        """The first of: an initialised Ray, `address`, `RAY_ADDRESS`, this machine's cluster, a new Ray."""
        if cls._current is None or not cls._current.alive:
            connection = cls()
            try:
                if not ray.is_initialized():
                    address = address or os.environ.get("RAY_ADDRESS") or internals.local_cluster()
                    connection._open(address or "local", workers)
                connection._driver = _this_driver()
            except BaseException:
                connection._cleanup.close()
                raise
            cls._current = connection
            atexit.register(connection._cleanup.close)
        elif address and cls._current._address not in (None, address):
            raise InputError(
                f"cannot use {address} while an open Session uses {cls._current._address}: close that first"
            )
        cls._current._users += 1
        return cls._current

    @property
    def private(self) -> bool:
        """rayreplay started this Ray."""
        return self._address == "local"

    @property
    def alone(self) -> bool:
        """This process started the Ray, so there is no autoscaler and no node to wait for."""
        return self.private or internals.started_here()

    @property
    def alive(self) -> bool:
        """False once the caller has shut Ray down, even if they have started another since."""
        return ray.is_initialized() and self._driver == _this_driver()

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            atexit.unregister(self._cleanup.close)
            self._cleanup.close()
            if Connection._current is self:
                Connection._current = None

    def _open(self, address: str, workers: int) -> None:
        self._address = address
        self._cleanup.enter_context(internals.no_uv_hook())
        if address == "local":
            with deferred():  # an interrupt in the middle would leave Ray's processes without an owner
                self._start(workers)
        else:
            _knock(address)
            self._init(f"cannot join the Ray cluster at {address}", address=address)

    def _start(self, workers: int) -> None:
        self._cleanup.enter_context(internals.quiet_head())
        scratch = self._cleanup.enter_context(_scratch())
        withheld = dict.fromkeys([*library_settings(os.environ), "RAY_ADDRESS"])
        with _environment({**withheld, **quiet_environment(scratch)}):
            # Ray starts a worker for each CPU ahead of time, and the ranks take those over.
            self._init("cannot start Ray", address="local", include_dashboard=False, num_cpus=workers)

    def _init(self, failure: str, **arguments: Any) -> None:
        self._cleanup.callback(self._shut_down)
        handler = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(logging_level=logging.ERROR, log_to_driver=False, **arguments)
        except Exception as error:  # Ray raises built-in errors of many kinds, and bare `Exception`
            raise ReplayError(f"{failure}: {error}") from None
        finally:
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, handler)

    def _shut_down(self) -> None:
        if self._driver is None or self.alive:
            ray.shutdown(wait_for_processes=True)


def _this_driver() -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _knock(address: str) -> None:
    """Fail at once where nothing listens: Ray itself would retry for many minutes."""
    if address == "auto":
        return
    parts = urlsplit(address if "://" in address else f"//{address}")
    if parts.scheme in ("http", "https"):
        raise InputError(
            f"{address} is the address of a Ray dashboard. Use `ray job submit --address {address} -- "
            "rayreplay run ...`, or give HOST:6379 or ray://HOST:10001"
        )
    try:
        port = parts.port or (10001 if parts.scheme == "ray" else None)
    except ValueError:
        port = None
    if not parts.hostname or not port:
        raise InputError(f"{address!r} is not a Ray address: write HOST:PORT, ray://HOST:PORT, auto or local")
    try:
        socket.create_connection((parts.hostname, port), _KNOCK_S).close()
    except OSError as error:
        raise ReplayError(
            f"no Ray cluster answers at {address} ({error.strerror or error}). "
            "Check --address and RAY_ADDRESS, or use --address local"
        ) from None


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    """A folder that is removed even if this process is killed: a shell waits for its pipe to close."""
    scratch = make_scratch()
    env = {**os.environ, "SCRATCH": str(scratch)}  # as an argument, the shell would find itself using it
    with Popen(
        _JANITOR, shell=True, env=env, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True
    ) as janitor:
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            janitor.kill()


@contextlib.contextmanager
def _environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Set variables, or unset those given as None, and put the whole environment back afterwards."""
    before = dict(os.environ)
    _become({name: value for name, value in {**before, **changes}.items() if value is not None})
    try:
        yield
    finally:
        _become(before)


def _become(wanted: Mapping[str, str]) -> None:
    for name in set(os.environ) - set(wanted):
        del os.environ[name]
    os.environ.update({name: value for name, value in wanted.items() if os.environ.get(name) != value})
