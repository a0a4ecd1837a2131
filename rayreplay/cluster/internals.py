"""Every use of Ray's private names, which any release may change.

Each name is looked up only when it is needed. If one is missing, rayreplay works without it and logs what
is lost. The one exception is a private Ray, which is not started unless it can be kept on loopback.
"""

import contextlib
import functools
import importlib
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import ray

from rayreplay.errors import ReplayError

_MISSING = (ImportError, AttributeError, TypeError)
_NODE_START_S = 5.0
_log = logging.getLogger(__name__)


@contextlib.contextmanager
def loopback_head() -> Iterator[None]:
    """While this is open, `ray.init()` starts a Ray that is on loopback and makes no outside calls."""
    with contextlib.ExitStack() as stack:
        try:
            # Ray read this from the environment at import. While it is true, Ray takes the address of the
            # interface that leads to 8.8.8.8, and listens on every interface.
            _replace(stack, _private("ray_constants"), "ENABLE_RAY_CLUSTER", False)
            node = _private("node").Node
            # The API server sends usage reports and queries cloud metadata addresses, even with no dashboard.
            _replace(stack, node, "start_api_server", lambda *_, **__: None)
        except _MISSING as error:
            raise ReplayError(
                f"cannot start a Ray that stays on loopback with Ray {ray.__version__} ({error}). "
                "Use `ray start --head` and --address auto, upgrade rayreplay, or install Ray 2.61"
            ) from None
        for name in ("start_monitor", "start_log_monitor"):  # not needed here, and slow to start
            with contextlib.suppress(*_MISSING):
                _replace(stack, node, name, lambda *_, **__: None)
        with contextlib.suppress(*_MISSING):
            _replace(stack, node, "start_raylet", _without_waiting_for_agents(node.start_raylet))
        with contextlib.suppress(*_MISSING):
            services = _private("services")
            _replace(stack, services, "get_node", functools.partial(_get_node_promptly, services.get_node))
        # Ray caches the first token that it reads. The private Ray has its own token, so the cache is
        # cleared before and after. Old versions of Ray have no tokens.
        with contextlib.suppress(*_MISSING):
            tokens = importlib.import_module("ray._raylet").AuthenticationTokenLoader.instance()
            tokens.reset_cache()
            stack.callback(tokens.reset_cache)
        yield


@contextlib.contextmanager
def no_uv_hook() -> Iterator[None]:
    """Under `uv run`, Ray would upload the current folder and build an environment for the workers."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(*_MISSING):  # Ray 2.44 does not do this
            _replace(stack, _private("ray_constants"), "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)
        yield


def local_cluster() -> str | None:
    """The address of the cluster that `ray start` runs on this machine, if there is one."""
    with _optional("look for a cluster on this machine", "Starting a private Ray; --address auto joins one"):
        services = _private("services")
        address = services.find_bootstrap_address(None)
        if address and address in services.find_gcs_addresses():  # the file outlives the cluster
            return address
    return None


def started_here() -> bool:
    """Whether `ray.init()` in this process started the Ray, rather than joining one."""
    with contextlib.suppress(*_MISSING):
        return bool(_private("worker")._global_node.is_head())
    return False


def node_mask() -> tuple[str, str | None] | None:
    """The variable with which Ray hides GPUs from an actor, and the value that the node itself gave it.

    For example `("HIP_VISIBLE_DEVICES", None)` on a node that Ray may use whole. None if Ray does not tell.
    """
    with _optional("show a rank its node's other GPUs", "Peer-to-peer transfers may be slow or fail"):
        vendor = _private("accelerators").get_accelerator_manager_for_resource("GPU")
        mask = _private("worker").global_worker.original_visible_accelerator_ids.get("GPU")
        return vendor.get_visible_accelerator_ids_env_var(), None if mask is None else ",".join(mask)
    return None


def log_folder() -> str:
    """In a worker: the folder of Ray's logs on this node, or else the one for temporary files."""
    with contextlib.suppress(*_MISSING):
        return str(_private("worker")._global_node.get_logs_dir_path())
    return tempfile.gettempdir()


def death_time_ms(actor: Any) -> float | None:
    """When Ray's head learned that an actor had died."""
    with contextlib.suppress(*_MISSING, KeyError, ray.exceptions.RayError):
        return float(_private("state").actors(actor._actor_id.hex())["EndTime"]) or None
    return None


def _without_waiting_for_agents(start_raylet: Callable[..., None]) -> Callable[..., None]:
    """A node waits until its two agents have loaded and have written their ports to files.

    A private Ray needs no dashboard agent, so its ports are written as -1, Ray's word for "not in use". The
    agent for runtime environments is given its port beforehand, and loads while the workers do.
    """

    def start(node: Any, *arguments: Any, **keywords: Any) -> None:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(*_MISSING):  # Ray 2.44 has no such files
                raylet = importlib.import_module("ray._raylet")
                for port in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"):
                    name = getattr(raylet, f"{port}_PORT_NAME")
                    raylet.persist_port(node._session_dir, node._node_id, name, -1)
                node._ray_params.runtime_env_agent_port = node._get_unused_port()
                services = _private("services")
                launch = functools.partial(_start_without_dashboard_agent, services.start_ray_process)
                _replace(stack, services, "start_ray_process", launch)
                # This imports a web server, only to choose a flag for that agent.
                _replace(stack, _private("utils"), "get_dashboard_dependency_error", lambda: None)
            start_raylet(node, *arguments, **keywords)

    return start


def _start_without_dashboard_agent(
    start_process: Callable[..., Any], command: list[str], *arguments: Any, **keywords: Any
) -> Any:
    """The raylet insists on an agent that lives as long as it does. `cat` ends when its pipe closes."""
    flag = "--dashboard_agent_command="
    command = [f'{flag}sh -c "exec cat"' if word.startswith(flag) else word for word in command]
    return start_process(command, *arguments, **keywords)


def _get_node_promptly(get_node: Callable[..., Any], gcs_address: str, *arguments: Any) -> Any:
    """Ray's `get_node` looks for a starting node only once a second. This calls it when the node is there."""
    with contextlib.suppress(*_MISSING, ray.exceptions.RayError):
        head = importlib.import_module("ray._raylet").GcsClient(address=gcs_address)
        deadline = time.monotonic() + _NODE_START_S
        while not head.get_all_node_info(timeout=_NODE_START_S) and time.monotonic() < deadline:
            time.sleep(0.01)
    return get_node(gcs_address, *arguments)


def _private(module: str) -> Any:
    return importlib.import_module(f"ray._private.{module}")


def _replace(stack: contextlib.ExitStack, owner: object, name: str, value: object) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


@contextlib.contextmanager
def _optional(purpose: str, consequence: str) -> Iterator[None]:
    try:
        yield
    except _MISSING as error:
        _log.warning("note: cannot %s with Ray %s (%s). %s.", purpose, ray.__version__, error, consequence)
