"""Every use of Ray's private parts, which any release may change.

Each is looked up only when it is needed. Where one is gone, a convenience is done without, and anything
that safety rests on is refused with the way around it.
"""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import ray

from rayreplay.errors import ReplayError

_GONE = (ImportError, AttributeError, TypeError)
_KNOWN_RAY = "2.61"


@contextlib.contextmanager
def quiet_head() -> Iterator[None]:
    """Until this ends, a Ray that this process starts is on loopback, with a token of its own."""
    with contextlib.ExitStack() as stack:
        with _needed_to("start a Ray that stays on loopback", "Use `ray start --head` and --address auto"):
            # Ray read this from the environment when it was imported.
            _replace(stack, _private("ray_constants"), "ENABLE_RAY_CLUSTER", False)
            # Ray keeps the first token that it reads. Ours must not mix with the caller's, before or after.
            forget_token = (
                importlib.import_module("ray._raylet").AuthenticationTokenLoader.instance().reset_cache
            )
            forget_token()
            stack.callback(forget_token)
            # The API server is what queries the clouds' metadata addresses, even with no dashboard.
            node = _private("node").Node
            _replace(stack, node, "start_api_server", lambda *_, **__: None)
        for name in ("start_monitor", "start_log_monitor"):  # these two only cost time
            with contextlib.suppress(*_GONE):
                _replace(stack, node, name, lambda *_, **__: None)
        yield


@contextlib.contextmanager
def no_uv_hook() -> Iterator[None]:
    """Under `uv run`, Ray would upload the current folder and build an environment for the workers."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(*_GONE):
            _replace(stack, _private("ray_constants"), "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)
        yield


def local_cluster() -> str | None:
    """The address that `ray start` left on this machine, if that cluster still runs."""
    with _needed_to("look for a cluster on this machine", "Give --address auto or --address local"):
        services = _private("services")
        address = services.find_bootstrap_address(None)
        return address if address and address in services.find_gcs_addresses() else None


def started_here() -> bool:
    """`ray.init()` in this process started the Ray, rather than joining one."""
    with contextlib.suppress(*_GONE):
        return bool(_private("worker")._global_node.is_head())
    return False


def node_mask() -> tuple[str, str | None]:
    """In an actor: the variable with which Ray hides GPUs, and the value that the node gave it."""
    with _needed_to("let a rank see its node's other GPUs", "Rehearse with --backend cpu"):
        vendor = _private("accelerators").get_accelerator_manager_for_resource("GPU")
        mask = _private("worker").global_worker.original_visible_accelerator_ids.get("GPU")
        return vendor.get_visible_accelerator_ids_env_var(), None if mask is None else ",".join(mask)


def _private(module: str) -> Any:
    return importlib.import_module(f"ray._private.{module}")


def _replace(stack: contextlib.ExitStack, owner: object, name: str, value: object) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


@contextlib.contextmanager
def _needed_to(purpose: str, way_around: str) -> Iterator[None]:
    try:
        yield
    except _GONE as error:
        raise ReplayError(
            f"cannot {purpose} with Ray {ray.__version__} ({error}). "
            f"{way_around}, upgrade rayreplay, or install Ray {_KNOWN_RAY}"
        ) from None
