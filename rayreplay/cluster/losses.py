"""After an actor is lost: finds out whether a rank has crashed, or a whole node is gone."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayreplay.cluster import internals
from rayreplay.cluster.crash import DeadRank
from rayreplay.cluster.rank_files import PostMortem, RankFiles, post_mortem
from rayreplay.cluster.worker import ActorLocation

_RANK_TIMEOUT_S = 5.0
_NODE_TIMEOUT_S = 25.0  # Ray can take 15 s and more to declare a node dead
_SHUTDOWN_S = 5.0  # how long a node that is shutting down is expected to outlive its workers


class ActorLosses(NamedTuple):
    crashed: Sequence[DeadRank] = ()
    """Empty if a node is gone, since the ranks on other nodes may have died of that."""
    lost_nodes: Mapping[str, str] = {}
    """The host of each, by Ray's id."""


def find_losses(
    actors: Sequence[Any], locations: Sequence[ActorLocation], known: Mapping[int, Exception]
) -> ActorLosses:
    """The lists are by rank. `known` has Ray's error for each rank that has already failed to answer."""
    errors, silent = dict(known), set()
    asked = {rank: actor.location.remote() for rank, actor in enumerate(actors) if rank not in known}
    for rank, answer in _answers(asked, _RANK_TIMEOUT_S).items():
        if isinstance(answer, ray.exceptions.GetTimeoutError):
            silent.add(rank)
        elif isinstance(answer, Exception):
            errors[rank] = answer
    if not errors:
        return ActorLosses()
    if preempted := [locations[rank] for rank, error in errors.items() if getattr(error, "preempted", False)]:
        return ActorLosses(lost_nodes={location.node: location.host for location in preempted})

    losses = _visit_nodes(actors, locations, errors, silent)
    if any(dead.killed for dead in losses.crashed):
        time.sleep(_SHUTDOWN_S)
        losses = _visit_nodes(actors, locations, errors, silent)
    return losses


def dead_nodes(hosts: Mapping[str, str]) -> dict[str, str]:
    """Of some nodes' hosts by Ray's id, those that Ray has declared dead."""
    alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
    return {node: host for node, host in hosts.items() if node not in alive}


def ray_reason(error: BaseException) -> str:
    """The last line of Ray's long message, which is the one that says why."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return (lines[-1] if lines else type(error).__name__).partition(" Worker exit detail")[0][:300]


def _visit_nodes(
    actors: Sequence[Any],
    locations: Sequence[ActorLocation],
    errors: Mapping[int, Exception],
    silent: set[int],
) -> ActorLosses:
    """Read the files of the ranks that have failed or are silent, with a task on each of their nodes."""
    files: dict[str, dict[int, RankFiles]] = {}
    for rank in [*errors, *silent]:
        files.setdefault(locations[rank].node, {})[rank] = locations[rank].files
    task = ray.remote(num_cpus=0, max_retries=0)(_post_mortems)
    asked = {
        node: task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote(own)
        for node, own in files.items()
    }
    answers = _answers(asked, _NODE_TIMEOUT_S)
    alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
    found: dict[int, PostMortem | None] = {}
    lost_nodes = {}
    for node, answer in answers.items():
        declared_dead = [rank for rank in files[node] if _is_death(errors.get(rank))]
        if node in alive and not isinstance(answer, Exception):
            found |= answer
        elif node in alive and declared_dead:  # the node itself reported these deaths, but is now too busy
            found |= dict.fromkeys(declared_dead, PostMortem(None, "", []))
        else:
            lost_nodes[node] = locations[min(files[node])].host
    if lost_nodes:
        return ActorLosses(lost_nodes=lost_nodes)
    crashed = []
    for rank in [*errors, *silent]:
        if report := found.get(rank):
            reason = ray_reason(errors[rank]) if rank in errors else "the process is gone"
            place, died_ms = locations[rank], internals.death_time_ms(actors[rank])
            crashed.append(DeadRank(rank, place.node, place.host, reason, died_ms, report))
    return ActorLosses(crashed)


def _is_death(error: Exception | None) -> bool:
    return isinstance(error, ray.exceptions.ActorDiedError | ray.exceptions.OutOfMemoryError)


def _post_mortems(files: dict[int, RankFiles]) -> dict[int, PostMortem | None]:
    return {rank: post_mortem(own) for rank, own in files.items()}


def _answers(asked: Mapping[Any, Any], timeout_s: float) -> dict[Any, Any]:
    """The result of each call, or else Ray's error, which is `GetTimeoutError` where none came in time."""
    if asked:
        ray.wait(list(asked.values()), num_returns=len(asked), timeout=timeout_s)
    answers = {}
    for key, call in asked.items():
        try:
            answers[key] = ray.get(call, timeout=0)
        except ray.exceptions.RayError as error:
            answers[key] = error
    return answers
