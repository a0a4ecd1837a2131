"""`run --resume`: how run.json stores a replay's options, and how they and its input are taken up again."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from rayreplay.cluster.environment import library_settings
from rayreplay.errors import InputError
from rayreplay.model.options import OPTIONS, Options
from rayreplay.model.run_info import RunInfo


def stored_options(options: Options) -> dict[str, Any]:
    """The `options` of run.json. A variable that is not the library's may be secret, so it gets None."""
    stored: dict[str, Any] = json.loads(json.dumps(vars(options), default=msgspec.to_builtins))
    del stored["progress"]
    stored["env"] = dict.fromkeys(options.env) | library_settings(options.env)
    return stored


def resumed_options(earlier: RunInfo, given: Mapping[str, Any]) -> Options:
    """The earlier run's options, with those that the user has `given` beside `--resume`.

    Only a `resumable` option may differ. A variable whose value was not stored must be given again.
    """
    stored = {name: value for name, value in earlier.options.items() if name in OPTIONS}
    if isinstance(calls := stored.get("calls"), dict):
        stored["calls"] = slice(calls.get("start"), calls.get("stop"), calls.get("step"))
    stored_env, given_env = stored.get("env", {}), given.get("env", {})
    env = {name: given_env.get(name) if value is None else value for name, value in stored_env.items()}
    if missing := sorted(name for name, value in env.items() if value is None):
        raise InputError(f"the run set {', '.join(missing)}, whose value is not stored: repeat its --env")
    # The backend is the one that `auto` chose at the time. The cluster may have moved since.
    before = Options().updated({**stored, "env": env, "backend": earlier.backend, "address": None})

    changes = {**given, "env": {**env, **given_env}}
    if changes.get("backend") == "auto":
        del changes["backend"]
    for name, value in changes.items():
        option = OPTIONS[name]
        if not option.resumable and before.updated({name: value}) != before:
            raise InputError(
                f"{option.flag} differs from the run that is being resumed: leave it out, or start anew"
            )
    return before.updated(changes)


def resumed_inputs(earlier: RunInfo) -> tuple[str, ...]:
    if not earlier.inputs or "-" in earlier.inputs:
        raise InputError("the run read a table or standard input: give its INPUT again beside --resume")
    return earlier.inputs
