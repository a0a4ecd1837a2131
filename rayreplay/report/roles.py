"""Each rank's role in a verdict, by host, and who waits for whom."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from rayreplay.findings import rank_ranges
from rayreplay.model.plan import Plan
from rayreplay.model.verdict import Verdict, Wait

ROLES = {
    "culprit": "culprit",
    "suspect": "suspect",
    "waiting": "waiting",
    "absent": "not in the input",
    "other": "nothing found",
}
"""Each role with its name in the legend, the most serious first."""


@dataclass(frozen=True)
class HostRoles:
    name: str
    ranks: list[tuple[int, str]]
    """Each rank with its role."""
    at_fault: bool

    @property
    def role(self) -> str:
        """The most serious role on the host."""
        return "culprit" if self.at_fault else most_serious(role for _, role in self.ranks)

    @property
    def rank_ranges(self) -> str:
        return rank_ranges(rank for rank, _ in self.ranks)


def rank_roles(plan: Plan) -> dict[int, str]:
    """Each rank's role. A later line here overrides an earlier one."""
    verdict = plan.verdict
    logged = plan.ranks["logged"].to_pylist()
    roles = {rank: "other" if present else "absent" for rank, present in enumerate(logged)}
    roles |= dict.fromkeys(verdict.waiting, "waiting")
    roles |= dict.fromkeys(verdict.suspects, "suspect")
    roles |= dict.fromkeys(verdict.culprits, "culprit")
    return roles


def most_serious(roles: Iterable[str]) -> str:
    present = set(roles)
    return next((role for role in ROLES if role in present), "other")


def legend(roles: dict[int, str]) -> list[tuple[str, str, int]]:
    """Each role that some rank has, with its name and its number of ranks."""
    counts = Counter(roles.values())
    return [(role, name, counts[role]) for role, name in ROLES.items() if counts[role]]


def host_roles(plan: Plan, roles: dict[int, str]) -> list[HostRoles]:
    """The hosts in the order of their ranks. A host at fault is listed even if none of its ranks is known."""
    host_of = dict(enumerate(plan.ranks["host"].to_pylist()))
    by_host: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for rank, role in sorted(roles.items()):
        by_host[host_of.get(rank) or "host unknown"].append((rank, role))
    at_fault = dict.fromkeys(plan.verdict.hosts)
    return [HostRoles(name, by_host[name], name in at_fault) for name in {**by_host, **at_fault}]


def waits_in_order(verdict: Verdict) -> list[Wait]:
    """First the ranks that wait for a culprit or a suspect, then those that wait for them, and so on."""
    if not verdict.waits and verdict.waiting:
        waits_for = verdict.culprits or verdict.suspects
        return [Wait(ranks=verdict.waiting, waits_for=waits_for, place="directly or through others")]
    waiting_for: dict[int, list[int]] = defaultdict(list)
    for number, wait in enumerate(verdict.waits):
        for rank in wait.waits_for:
            waiting_for[rank].append(number)
    reached = [*verdict.culprits, *verdict.suspects]
    order: dict[int, Wait] = {}
    for rank in reached:  # which grows as the loop runs
        for number in waiting_for.pop(rank, ()):
            if number not in order:
                order[number] = verdict.waits[number]
                reached += verdict.waits[number].ranks
    return [*order.values(), *(wait for number, wait in enumerate(verdict.waits) if number not in order)]
