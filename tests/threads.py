"""Ranks as threads of the test's process: the whole engine on the cpu backend, without Ray."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

from rayreplay.rank.contract import Membership, Settings, Stopped
from rayreplay.rank.cpu import CpuBackend
from rayreplay.rank.cpu_library import CpuLibrary
from rayreplay.rank.runner import Runner
from rayreplay.rank.schedule import Schedule


class Network:
    """The barrier and the transport."""

    def __init__(self, ranks, tight):
        self.tight = tight
        self._barrier = threading.Barrier(ranks)
        self._changed = threading.Condition()
        self._posts = {}

    def wait(self):
        try:
            self._barrier.wait(60)
        except threading.BrokenBarrierError:
            raise Stopped from None

    def exchange(self, posts):
        def complete(post):
            others = self._posts[post.key].values()
            return [other.signature for other in others] == [post.signature] * post.parties

        with self._changed:
            for post in posts:
                self._posts.setdefault(post.key, {})[post.party] = post
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._barrier.broken or all(map(complete, posts)), 60)
            if not all(map(complete, posts)):
                raise Stopped
            posted = [[self._posts[post.key][i].payload for i in range(post.parties)] for post in posts]
            return [[payload for payload in payloads if payload is not None] for payloads in posted]

    def stop(self):
        self._barrier.abort()
        with self._changed:
            self._changed.notify_all()


class Ranks:
    def __init__(self, plan, *, tight=True, include_faulty=False):
        self.schedule = Schedule(plan, include_faulty=include_faulty)
        count = len(plan.ranks)
        self.network = Network(count, tight)
        self.backends = [CpuBackend(CpuLibrary(self.network)) for _ in range(count)]
        self.runners = [Runner(rank, backend) for rank, backend in enumerate(self.backends)]
        for comm in self.schedule.communicators.to_pylist():
            for comm_rank, rank in enumerate(comm["ranks"]):
                membership = Membership(comm["comm"], comm["nranks"], comm_rank, b"%d" % comm["comm"])
                self.runners[rank].connect([membership])

    def start(self, **settings):
        pool = ThreadPoolExecutor(len(self.runners))
        self.futures = [
            pool.submit(runner.run, self.schedule.for_rank(rank), Settings(**settings), self.network)
            for rank, runner in enumerate(self.runners)
        ]
        pool.shutdown(wait=False)
        return self

    def rows(self):
        rows = pa.concat_tables(runner.drain() for runner in self.runners)
        return rows.sort_by([(name, "ascending") for name in ("repeat", "call", "rank")]).to_pylist()

    def stop(self):
        for runner in self.runners:
            runner.abort()
        self.network.stop()

    def run(self, **settings):
        try:
            for future in self.start(**settings).futures:
                future.result(120)
        except BaseException:
            self.stop()
            raise
        return self.rows()
