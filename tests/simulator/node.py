"""A node around the real `Server`. Its orders are those of `ps.node.generation`, on integers."""

from collections import deque

from ps import messages as m
from ps.server.machine import Server


def gradient(epoch, row):
    return hash((epoch, row)) % 2**61


class Sums:
    """The server's arithmetic."""

    def __init__(self, masters):
        self.masters = masters

    def average(self, shard, parts):
        return sum(values for values, _ in parts)

    def squared_norm(self, values):
        return 1.0

    def update(self, step, gradients, scale):
        for shard, found in gradients.items():
            self.masters[shard] += found.values or 0

    def weights(self, shard):
        return self.masters[shard]


class Node:
    def __init__(self, cluster, member, workers):
        self.cluster = cluster
        self.member = member
        self.rank = member.rank
        self.rows = range(self.rank, cluster.rows, workers) if self.rank < workers else None
        self.alive = True
        self.generation = 0
        self.shelf = {}
        self.orders = deque()
        self.script = None
        self.report(m.Hello(*member, f"host-{self.rank // 4}", str(self.rank), pid=0))

    def report(self, message, payload=b""):
        self.cluster.to_coordinator(self, message, payload)

    def on_order(self, order, payload):
        match order:
            case m.Welcome():
                census = m.Census(rows=len(self.rows or ()))
                self.cluster.clock.after(
                    self.cluster.random.uniform(0, 1), self.report, m.Loaded(census, "cpu")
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
        if isinstance(message, m.Part):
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
                case m.Share():
                    self.carry_out(self.server.share())
                    yield from self.pull(order.step)
                case m.Train():
                    yield from self.train(order)
                    answer = m.Trained(self.generation, m.Tally(self.tally), 0)
                case m.Snapshot():
                    self.snapshot(order)
                    answer = m.Copied(self.generation, 0)
            self.report(answer)

    def restore(self, order, part):
        self.addresses = order.addresses
        if order.snapshot is not None:
            for owner in order.give_to:
                self.send(owner, m.Part(order.snapshot, owner), self.shelf[order.snapshot, owner])
            while (order.snapshot, self.rank) not in self.shelf:
                yield
            part = self.shelf[order.snapshot, self.rank]
        masters, self.tally = part
        self.sums = Sums(dict(masters))
        self.server = Server(self.plan, self.rank, order.step, self.cluster.clip_norm, self.sums)
        self.steps = [-1] * len(self.plan.shards)
        self.weights = [None] * len(self.plan.shards)

    def train(self, leg):
        cluster = self.cluster
        if leg.start == 0:
            self.tally = 0
        for step in range(leg.start, leg.stop):
            assert len(set(self.weights)) == 1, "a step began on weights from different steps"
            ready = cluster.clock.now + (seconds := cluster.random.uniform(0, 0.2))
            cluster.clock.after(seconds, self.wake)
            while cluster.clock.now < ready:
                yield
            rows = self.rows[step :: cluster.steps]
            self.tally += len(rows)
            values = sum(gradient(leg.epoch, row) for row in rows) if rows else None
            for shard in range(len(self.plan.shards)):
                push = m.Push(shard, leg.base + step, len(rows))
                self.carry_out(self.server.receive(self.rank, push, values))
            yield from self.pull(leg.base + step + 1)

    def pull(self, step):
        while min(self.steps) < step:
            yield

    def snapshot(self, order):
        self.shelf = {k: v for k, v in self.shelf.items() if k[0] in (order.keep, order.snapshot)}
        label, part = m.Part(order.snapshot, self.rank), (dict(self.sums.masters), self.tally)
        self.keep(label, part)
        for keeper in order.keepers:
            self.send(keeper, label, part)

    def keep(self, label, part):
        self.shelf[label.snapshot, label.owner] = part
        self.report(m.Held(self.generation, label.snapshot, label.owner))

    def carry_out(self, sends):
        for to, message, values in sends:
            for rank in to:
                if rank != self.rank:
                    self.send(rank, message, values)
                else:
                    self.steps[message.shard], self.weights[message.shard] = message.step, values

    def send(self, rank, message, values):
        self.cluster.to_peer(self, rank, message, values)
