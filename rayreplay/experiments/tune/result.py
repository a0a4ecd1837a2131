"""What `tune` found, as JSON and as the files of its folder."""

import os
import shlex
from dataclasses import dataclass, field
from typing import Any, Literal

from rayreplay.errors import InputError
from rayreplay.experiments.tune import PLUGIN, PLUGIN_SOURCE
from rayreplay.experiments.tune.choices import Choice, tuner_csv
from rayreplay.experiments.tune.kinds import TunableKind
from rayreplay.results.comparison import Change
from rayreplay.results.folder import Folder

TUNER_CSV, TUNER_ENV, VARIABLES_ENV = "tuner.csv", "tuner.env", "variables.env"
_JSON, _SOURCE = "tune.json", "plugin.c"


@dataclass(kw_only=True)
class KindResult:
    kind: TunableKind
    default: str | None = None
    """What the library chooses by itself, such as `ring/simple/16`."""
    ratios: dict[Choice, float] = field(default_factory=dict)
    """In the search: each candidate's time over that of the defaults."""
    rejected: dict[Choice, str] = field(default_factory=dict)
    best: Choice | None = None
    change: Change | None = None
    """With `best` in the tuner file, against the defaults, on the whole trace."""
    kept: bool = False


@dataclass(kw_only=True)
class TuneResult:
    kinds: list[KindResult] = field(default_factory=list)
    change: Change | None = None
    """Of the whole trace with the tuner file. None if no rule was kept."""
    variables: dict[str, str] = field(default_factory=dict)
    variables_change: Change | None = None
    plugin: bytes | None = None
    needs_plugin: bool = True
    thorough: bool = False
    """Every candidate was tried, and whatever looked faster was judged. Only then are the defaults best."""
    warnings: list[str] = field(default_factory=list)
    used_s: float = 0.0
    folder: str | None = None

    @property
    def rules(self) -> list[tuple[TunableKind, Choice, Change]]:
        return [
            (one.kind, one.best, one.change) for one in self.kinds if one.kept and one.best and one.change
        ]

    @property
    def verdict(self) -> Literal["tuned", "defaults", "inconclusive"]:
        return "tuned" if self.rules or self.variables else "defaults" if self.thorough else "inconclusive"

    @property
    def tuner_variables(self) -> dict[str, str]:
        """What a job must set to use the stored rules. Nothing if there are none."""
        if not (self.rules and self.folder):
            return {}
        folder = self.folder if "://" in self.folder else os.path.abspath(os.path.expanduser(self.folder))
        plugin = {"NCCL_TUNER_PLUGIN": f"{folder}/{PLUGIN}"} if self.needs_plugin else {}
        return {**plugin, "NCCL_TUNER_CONFIG_FILE": f"{folder}/{TUNER_CSV}"}

    def to_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "rules": [
                _kind(kind) | choice._asdict() | _interval(change) for kind, choice, change in self.rules
            ],
            **_interval(self.change),
            "env": self.tuner_variables,
            "variables": {"env": self.variables, **_interval(self.variables_change)},
            "kinds": [_kind(one.kind) | _searched(one) for one in self.kinds],
            "warnings": self.warnings,
            "used_s": self.used_s,
            "out": self.folder,
        }

    def save(self, folder: Folder) -> None:
        """With no rule there is no tuner.csv: on RCCL even an empty one would replace the shipped table."""
        self.folder = folder.location
        if self.rules:
            folder.write(TUNER_CSV, tuner_csv({kind: choice for kind, choice, _ in self.rules}).encode())
            folder.write(TUNER_ENV, _exports(self.tuner_variables))
            folder.write(_SOURCE, PLUGIN_SOURCE.encode())
            if self.plugin:
                folder.write(PLUGIN, self.plugin)
        if self.variables:
            folder.write(VARIABLES_ENV, _exports(self.variables))
        folder.write_json(_JSON, self.to_json())


def check_no_tuning(folder: Folder) -> None:
    ours = (TUNER_CSV, TUNER_ENV, VARIABLES_ENV, _JSON, _SOURCE, PLUGIN)
    if taken := [name for name in folder.names() if name in ours]:
        raise InputError(f"{folder.location} already holds {', '.join(taken)}: name a new folder")


def _exports(variables: dict[str, str]) -> bytes:
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()).encode()


def _interval(change: Change | None) -> dict[str, float]:
    """Keeping the defaults changes nothing."""
    return {name: getattr(change, name, 0.0) for name in ("change_pct", "low_pct", "high_pct")}


def _kind(kind: TunableKind) -> dict[str, Any]:
    return {
        "collective": kind.func.name,
        **{name: getattr(kind, name) for name in ("min_bytes", "max_bytes", "nodes", "nranks", "share_pct")},
        "calls": len(kind.calls),
    }


def _searched(one: KindResult) -> dict[str, Any]:
    timed = {choice: 100 * (ratio - 1) for choice, ratio in sorted(one.ratios.items(), key=lambda x: x[1])}
    candidates = [
        choice._asdict() | {"change_pct": timed.get(choice), "rejected": one.rejected.get(choice)}
        for choice in {**timed, **one.rejected}
    ]
    return {
        "default": one.default,
        "best": one.best and str(one.best),
        "kept": one.kept,
        "candidates": candidates,
    }
