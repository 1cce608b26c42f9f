"""The coordinator's decisions. Events go in, and requests go out through `World`.

A fit is a series of generations, and each runs the same script:

1. Assemble: wait until every rank is held by a node that has loaded its rows.
2. Assign: every node drops its links and its work, and listens afresh.
3. Restore: all go back to the last snapshot, else to the last checkpoint, else to the start.
4. Train until the last epoch is stored.

Losing a node or a link abandons the script wherever it stands, and starts the next generation.
"""

from msgspec.structs import replace

from ps import messages as m
from ps.coordinator.epochs import Announcements, Epochs
from ps.coordinator.failures import Failures
from ps.coordinator.ledger import Ledger, Save
from ps.coordinator.roster import Roster, check_rows
from ps.coordinator.rounds import Rounds, Script
from ps.coordinator.world import (
    Event,
    Lost,
    Recalled,
    Received,
    Schedule,
    Signalled,
    World,
    Written,
)
from ps.errors import ClusterError, Interrupted, revive
from ps.mesh import topology_of
from ps.plan.model import Plan
from ps.plan.placement import make_plan


class Coordinator:
    def __init__(self, schedule: Schedule, world: World) -> None:
        self.finished = False
        self._schedule = schedule
        self._mesh = schedule.mesh
        self._world = world
        self._roster = Roster(world, topology_of(schedule.mesh).servers)
        self._ledger: Ledger | None = None
        self._told: Announcements | None = None
        self._plan: Plan | None = None
        self._epochs: Epochs | None = None  # set while the generation trains
        self._failures = Failures(schedule.mesh.max_failures)
        self._causes: list[str] = []  # of the recovery under way
        self._suspect_link: str | None = None
        self._troubled_since = self._assembled_at = 0.0
        self._furthest = 0  # the latest step that any worker has computed
        self._signal: tuple[int, float] | None = None  # its number, and when patience ends
        self._roster.launch(schedule.workers)
        self._open(generation=1)

    def handle(self, event: Event) -> None:
        """Raises a `MeshError` when the fit cannot go on."""
        match event:
            case Received() if self._roster.holds(event.member):
                self._receive(event)
            case Received(member):
                self._world.drop(member)
            case Lost(member) if self._roster.holds(member):
                self._lose(event)
            case Written(snapshot, at) if self._ledger:
                self._ledger.written(snapshot, at)
            case Signalled(number):
                self._signal = number, self._world.now() + self._mesh.heartbeat_timeout
        if self._signal and (not self._epochs or self._world.now() >= self._signal[1]):
            raise Interrupted(self._signal[0])
        next(self._script, None)

    def _receive(self, event: Received) -> None:
        rank, message = event.member.rank, event.message
        match message:
            case m.Hello():
                self._roster.greet(message)
            case m.Loaded():
                if not self._roster.admit(rank, message):
                    self._causes.append("the source gave other rows when it was read again")
                    self._relaunch(self._roster.workers, deal_again=True)
                    self._next_generation()
            case m.Failed(kind, text):
                raise revive(kind, text)
            case m.Unfit(reason):
                self._lose(Lost(event.member, reason, died=False))
            case m.Done() | m.Beat() | m.Held() | m.LinkDown() if (
                message.generation != self._rounds.generation
            ):
                pass
            case m.Done():
                self._rounds.answered(rank, message, event.payload)
            case m.Beat(_, step) if self._epochs:
                self._rounds.beat(rank, message)
                self._furthest = max(self._furthest, step)
                self._world.show(self._furthest, self._epochs.total_steps)
            case m.Held(_, snapshot, owner) if self._ledger:
                self._ledger.held(snapshot, owner, rank, event.at)
            case m.LinkDown(_, peer, reason):
                other = "the driver" if peer == m.COORDINATOR else self._roster.places[peer]
                self._note_trouble()
                self._suspect_link = (
                    f"the link between {self._roster.places[rank]} and {other} broke: {reason}"
                )
                self._next_generation()

    # The script

    def _run(self) -> Script[None]:
        yield from self._assemble()
        self._ledger = self._ledger or Ledger(
            self._schedule.pace, self._world.now(), self._schedule.layout.table_bytes
        )
        ledger = self._ledger
        row_counts = self._roster.row_counts()
        check_rows(row_counts, self._schedule.validates)
        recalled = None if ledger.committed else self._world.recall(row_counts)
        epochs = yield from self._restore(ledger, recalled)
        del recalled  # a whole checkpoint, which the nodes now have
        self._epochs = epochs
        if ledger.committed:  # make up for the copies that were lost
            yield from epochs.save(Save.SNAPSHOT)
        yield from epochs.run(stopping=lambda: self._signal is not None)
        if self._signal:
            raise Interrupted(self._signal[0])
        self.finished = True

    def _assemble(self) -> Script[None]:
        roster, timeout = self._roster, self._mesh.start_timeout
        began, patience = self._world.now(), self._mesh.heartbeat_timeout
        while roster.loading:
            yield
            if roster.loading and (waited := self._world.now() - began) > patience:
                rank, patience = min(roster.absent or roster.loading), 2 * patience
                need = "its task to start" if roster.absent else "its rows"
                self._world.notice(f"after {waited:.0f} s, {roster.places[rank]} waits for {need}")
            if roster.overdue(timeout):
                self._shrink()
        self._assembled_at = self._world.now()

    def _shrink(self) -> None:
        roster = self._roster
        wanted, found = len(roster.places), len(roster.places) - len(roster.absent)
        shortage = (
            f"{wanted} task slots are needed, but after start_timeout="
            f"{self._mesh.start_timeout:g} s only {found} were found"
        )
        workers = roster.workers - len(roster.absent)
        if workers < (self._mesh.min_workers or self._schedule.workers):
            raise ClusterError(
                "; ".join([*self._causes, shortage])
                + ": add executors, raise start_timeout, or lower workers or min_workers"
            )
        self._world.notice(f"{shortage}; going on with workers={workers}")
        self._relaunch(workers, deal_again=False)

    def _restore(self, ledger: Ledger, recalled: Recalled | None) -> Script[Epochs]:
        schedule, world, roster, rounds = self._schedule, self._world, self._roster, self._rounds
        snapshot = ledger.committed
        progress = recalled.progress if recalled else snapshot and snapshot.progress
        assert progress
        self._plan = plan = self._plan or self._choose_plan(recalled and recalled.plan)
        world.assembled(plan, roster.seats())
        assign = roster.assignment(rounds.generation, plan)
        assigned = yield from rounds.ask(
            m.Assigned, lambda i: replace(assign, host=world.listen_host(roster.places[i].member))
        )
        if self._suspect_link:  # every node has answered, so the fault lay between them
            self._count_failure(self._suspect_link)

        self._told = told = self._told or Announcements(
            progress.history, world.now() - schedule.began
        )
        epochs = Epochs(schedule, world, roster, rounds, ledger, told, plan, progress)
        step = progress.base + progress.step
        addresses = tuple(answer.address for answer, _ in assigned)
        number = snapshot.number if snapshot else None
        order = m.Restore(addresses, step, epochs.total_steps, epochs.scores(), number, ())
        handovers = ledger.handovers() if snapshot else {}
        replaced = {owner for owners in handovers.values() for owner in owners}
        yield from rounds.ask(
            m.Done,
            lambda i: replace(order, give_to=tuple(handovers.get(i, ())), inherits=i in replaced),
            lambda rank: recalled.part(plan, rank) if recalled else b"",
        )
        for block in recalled.rows(plan) if recalled else ():
            yield from rounds.ask_some(m.Done, block)
        yield from epochs.mirror()
        yield from rounds.ask(m.Done, m.PublishAll(step))

        if self._causes:
            told.recoveries[told.records] += 1
            epochs.progress = replace(progress, history=told.counted(progress.history))
            source = "the snapshot at " if snapshot else "the checkpoint at " if step else ""
            self._report_recovery(f"{source}{progress}", step)
        self._furthest = step
        self._failures.recovered(step)
        return epochs

    def _choose_plan(self, stored: Plan | None) -> Plan:
        workers = self._roster.seats()[: self._roster.workers]
        on_gpu = all(seat["device"] != "cpu" for seat in workers)
        hosts = [worker["host"] for worker in workers]
        plan = make_plan(self._schedule.layout, topology_of(self._mesh), hosts, on_gpu)
        alike = stored and (stored.shape, stored.workers) == (plan.shape, plan.workers)
        return stored if stored and alike else plan

    # Setbacks

    def _lose(self, lost: Lost) -> None:
        rank = lost.member.rank
        self._note_trouble()
        self._count_failure(f"{self._roster.places[rank]} was lost: {lost.reason}", lost)
        if self._ledger:
            self._ledger.forget(rank)
        if self._roster.can_vouch_for(rank):
            self._roster.replace(rank)
        else:  # read again alone, its rows might overlap the others', and nobody would know
            self._relaunch(self._roster.workers, deal_again=True)
        self._next_generation()

    def _note_trouble(self) -> None:
        if not self._causes and not self._suspect_link:
            self._troubled_since = self._world.now()
        if self._epochs:
            self._failures.trained_to(self._epochs.progress.base + self._epochs.progress.step)

    def _count_failure(self, cause: str, lost: Lost | None = None) -> None:
        self._suspect_link = None
        hint = self._failures.count(cause, lost, self._roster.latest_incarnation)
        self._causes.append(cause)
        self._world.notice(f"{cause}; recovering{hint}")

    def _report_recovery(self, source: str, step: int) -> None:
        now = self._world.now()
        self._world.notice(
            f"recovered in {now - self._troubled_since:.1f} s ({now - self._assembled_at:.2f} s "
            f"after the last node was ready), from {source}, with about "
            f"{max(0, self._furthest - step)} steps to replay; the cause: {'; '.join(self._causes)}"
        )
        self._causes = []

    def _relaunch(self, workers: int, deal_again: bool) -> None:
        """Every node is new, so no snapshot and no plan is left."""
        self._roster.launch(workers, deal_again)
        self._plan = None
        if self._ledger:
            self._ledger.committed = None

    def _next_generation(self) -> None:
        if self._ledger:
            self._ledger.abandon()
        self._open(self._rounds.generation + 1)

    def _open(self, generation: int) -> None:
        self._epochs = None
        self._rounds = Rounds(self._world, self._roster, generation, self._mesh.heartbeat_timeout)
        self._script = self._run()
