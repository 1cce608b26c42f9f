"""A node around the real `Server`. Its orders are those of `ps.node.generation`, on integers."""

from collections import deque

from ps import messages as m
from ps.mesh import lead, stride
from ps.server.machine import Server
from ps.server.stale import StaleServer


def gradient(epoch, row):
    return hash((epoch, row)) % 2**61


class Sums:
    """The server's arithmetic."""

    def __init__(self, masters):
        self.masters = masters

    def average(self, shard, parts):
        return sum(values for values, _ in parts)

    def squared_norm(self, means):
        return 1.0

    def update(self, step, gradients, scale):
        for shard, found in gradients.items():
            self.masters[shard] += found.values or 0

    def weights(self, shard, ahead=None):
        return self.masters[shard]


class Node:
    def __init__(self, cluster, member, workers):
        self.cluster = cluster
        self.member = member
        self.rank = member.rank
        self.rows = range(self.rank, cluster.rows, workers) if self.rank < workers else None
        self.lead = lead(cluster.schedule.mesh)
        self.alive = True
        self.step = 0
        self.generation = 0
        self.shelf = {}
        self.orders = deque()
        self.script = None
        self.report(m.Hello(*member, f"host-{self.rank // 4}", str(self.rank)))

    def report(self, message, payload=b""):
        self.cluster.to_coordinator(self, message, payload)

    def on_order(self, order, payload):
        match order:
            case m.Welcome():
                census = m.RowCounts(rows=len(self.rows or ()))
                self.cluster.clock.after(
                    self.cluster.random.uniform(0, 1), self.report, m.Loaded(census)
                )
            case m.Assign():
                self.generation, self.plan = order.generation, order.plan
                self.orders.clear()
                self.script = self.obey()
                self.report(m.Assigned(self.generation, self.member))
            case _:
                self.orders.append((order, payload))
                self.wake()

    def on_peer(self, sender, message, values):
        if isinstance(message, m.SnapshotPart):
            self.keep(message, values)
        else:
            self.carry_out(self.server.receive(sender, message, values))
        self.wake()

    def wake(self):
        if self.alive:
            next(self.script)

    def obey(self):
        while True:
            while not self.orders:
                yield
            order, payload = self.orders.popleft()
            answer = m.Done(self.generation)
            match order:
                case m.Restore():
                    yield from self.restore(order, payload)
                case m.PublishAll():
                    self.carry_out(self.server.share())
                    yield from self.pull(order.step)
                case m.Train():
                    yield from self.train(order) if self.rows is not None else ()
                    yield from self.pull(order.base + order.stop)
                    answer = m.Trained(self.generation, m.LossSum(self.tally, 0, self.tally), 0)
                case m.Snapshot():
                    self.snapshot(order)
                    answer = m.Copied(self.generation, 0)
            self.report(answer)

    def restore(self, order, part):
        self.addresses = order.addresses
        if order.snapshot is not None:
            for owner in order.give_to:
                self.send(
                    owner, m.SnapshotPart(order.snapshot, owner), self.shelf[order.snapshot, owner]
                )
            while (order.snapshot, self.rank) not in self.shelf:
                yield
            part = self.shelf[order.snapshot, self.rank]
        masters, self.tally = part
        self.sums = Sums(dict(masters))
        kind = Server if self.lead is None else StaleServer
        self.server = kind(self.plan, self.rank, order.step, self.cluster.clip_norm, self.sums)
        heard = masters if self.rows is None else range(len(self.plan.shards))
        self.clocks = dict.fromkeys(heard, -1)
        self.weights = {}
        self.step = order.step

    def train(self, leg):
        cluster, rows = self.cluster, []
        if leg.opens:
            self.tally = 0
        for step in range(leg.start, leg.stop):
            self.check_lead()
            ready = cluster.clock.now + (seconds := cluster.random.choice([0.02, 0.05, 0.5]))
            cluster.clock.after(seconds, self.wake)
            while cluster.clock.now < ready:
                yield
            rows += self.rows[step :: cluster.steps]
            self.step += 1
            last = step + 1 == leg.stop
            if last or (step + 1) % stride(cluster.schedule.mesh) == 0:
                values = sum(gradient(leg.epoch, row) for row in rows) if rows else None
                for shard in range(len(self.plan.shards)):
                    push = m.Push(shard, self.step - 1, len(rows), last=last)
                    self.carry_out(self.server.receive(self.rank, push, values))
                self.tally, rows = self.tally + len(rows), []
                yield from self.pull(self.step - (self.lead or 0))

    def check_lead(self):
        if self.lead is None:
            assert len(set(self.weights.values())) == 1, "weights are from different steps"
            return
        peers = [self.cluster.nodes[member] for member in self.addresses[: self.plan.workers]]
        if all(peer.generation == self.generation for peer in peers):
            ahead = self.step - min(peer.step for peer in peers)
            assert ahead <= self.lead, "a worker passed the staleness bound"
            self.cluster.fired["at the bound"] += ahead == self.lead > 0

    def pull(self, clock):
        while min(self.clocks.values(), default=clock) < clock:
            yield

    def snapshot(self, order):
        self.shelf = {k: v for k, v in self.shelf.items() if k[0] in (order.keep, order.snapshot)}
        label, part = (
            m.SnapshotPart(order.snapshot, self.rank),
            (dict(self.sums.masters), self.tally),
        )
        self.keep(label, part)
        for keeper in order.keepers:
            self.send(keeper, label, part)

    def keep(self, label, part):
        self.shelf[label.snapshot, label.owner] = part
        self.report(m.Held(self.generation, label.snapshot, label.owner))

    def carry_out(self, sends):
        for to, message, values, _ in sends:
            for rank in to:
                if rank != self.rank:
                    self.send(rank, message, values)
                else:
                    self.clocks[message.shard], self.weights[message.shard] = message.clock, values

    def send(self, rank, message, values):
        self.cluster.to_peer(self, rank, message, values)
