"""Joining a Ray cluster, or starting a private one that stays on loopback and contacts nothing."""

import atexit
import contextlib
import inspect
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
from rayreplay.cluster.serialization import send_tables_without_pandas
from rayreplay.errors import InputError, ReplayError

_CONNECT_TIMEOUT_S = 10.0
_LONGEST_TEMP_DIR = 20  # Ray adds about 70 characters for its sockets, whose paths may have 107
# Removes $SCRATCH once its standard input closes. It first waits up to 90 s until no process has the folder
# on its command line, because a Ray worker that is still starting would create the folder again.
_CLEANUP = """
read -r _
for _ in $(seq 30); do sleep 3; grep -qsF -- "$SCRATCH" /proc/[0-9]*/cmdline || break; done
rm -rf -- "$SCRATCH"
"""


def quiet_environment(scratch: Path) -> dict[str, str]:
    """The variables under which Ray's processes contact nothing, and write only below `scratch`."""
    # A Ray head queries the metadata addresses of Azure, GCP and AWS, unless its home has this file.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(scratch),
        "RAY_TMPDIR": str(scratch),
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off",  # not a URL, so even the notice of having opted out is not sent
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite the name: loopback only, on Linux too
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_worker_niceness": "0",  # by default workers run at low priority, which disturbs timings
        # These two default to places under HOME, and should stay under the user's real one.
        "CUPY_CACHE_DIR": os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache"),
        "PYTHONUSERBASE": site.getuserbase(),
    }


def make_scratch() -> Path:
    """A private folder whose path is short enough for Ray."""
    short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_DIR
    return Path(tempfile.mkdtemp(prefix="rr-", dir=None if short else "/tmp"))


class Connection:
    """This process's connection to Ray, shared by all open sessions.

    The last `release` closes it, unless the caller had called `ray.init()` themselves.
    """

    _current: "Connection | None" = None

    def __init__(self) -> None:
        self._address: str | None = None  # None if the caller had called `ray.init()`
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
                send_tables_without_pandas()
                internals.node_mask()  # if the ranks will lack this, the note should appear on the driver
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
        """Whether rayreplay started this Ray."""
        return self._address == "local"

    @property
    def alone(self) -> bool:
        """Whether this process started the Ray, so that there is no autoscaler and no node to wait for."""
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
            with deferred():  # after an interrupt in the middle, nothing would stop Ray's processes
                self._start(workers)
        else:
            _check_reachable(address)
            self._init(f"cannot join the Ray cluster at {address}", address=address)

    def _start(self, workers: int) -> None:
        self._cleanup.enter_context(internals.loopback_head())
        scratch = self._cleanup.enter_context(_scratch())
        withheld = dict.fromkeys([*library_settings(os.environ), "RAY_ADDRESS"])
        masks = {}
        if Path("/dev/kfd").exists() and (mask := os.environ.get("CUDA_VISIBLE_DEVICES")):
            # HIP obeys this variable too, but on AMD GPUs Ray reads only HIP's own.
            masks["HIP_VISIBLE_DEVICES"] = os.environ.get("HIP_VISIBLE_DEVICES") or mask
        with _environment({**withheld, **masks, **quiet_environment(scratch)}):
            self._init(
                "cannot start Ray",
                address="local",
                include_dashboard=False,
                num_cpus=workers,  # Ray prestarts a worker process for each CPU, and the ranks use those
                # Otherwise Ray takes any /dev/accel* or /dev/vfio/N for a TPU, and asks Google's metadata
                # address about it.
                resources={"TPU": 0},
            )

    def _init(self, failure: str, **arguments: Any) -> None:
        self._cleanup.callback(self._shut_down)
        handler = signal.getsignal(signal.SIGTERM)  # `ray.init` replaces it
        try:
            ray.init(logging_level=logging.ERROR, log_to_driver=False, **arguments)
        except Exception as error:  # Ray raises built-in errors of many kinds, and bare `Exception`
            raise ReplayError(f"{failure}: {error}") from None
        finally:
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, handler)

    def _shut_down(self) -> None:
        if self._driver is None or self.alive:
            can_wait = "wait_for_processes" in inspect.signature(ray.shutdown).parameters  # not in Ray 2.55
            ray.shutdown(**({"wait_for_processes": True} if can_wait else {}))


def _this_driver() -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _check_reachable(address: str) -> None:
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
        socket.create_connection((parts.hostname, port), _CONNECT_TIMEOUT_S).close()
    except OSError as error:
        raise ReplayError(
            f"no Ray cluster answers at {address} ({error.strerror or error}). "
            "Check --address and RAY_ADDRESS, or use --address local"
        ) from None


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    """A temporary folder. If this process is killed, a shell sees its pipe close and removes the folder."""
    scratch = make_scratch()
    env = {**os.environ, "SCRATCH": str(scratch)}  # not an argument, or the script would wait for itself
    with Popen(
        _CLEANUP,
        shell=True,
        env=env,
        stdin=PIPE,
        stdout=DEVNULL,
        stderr=DEVNULL,
        start_new_session=True,
    ) as cleaner:
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            cleaner.kill()


@contextlib.contextmanager
def _environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Set variables, or unset those given as None, and put the whole environment back afterwards."""
    before = dict(os.environ)
    _set_environment({name: value for name, value in {**before, **changes}.items() if value is not None})
    try:
        yield
    finally:
        _set_environment(before)


def _set_environment(wanted: Mapping[str, str]) -> None:
    for name in set(os.environ) - set(wanted):
        del os.environ[name]
    os.environ.update({name: value for name, value in wanted.items() if os.environ.get(name) != value})
