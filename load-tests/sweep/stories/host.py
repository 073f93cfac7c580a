"""The cases with a host."""

import functools

from cases import Dependency, Deployment, Manner, Moment
from hosts.curio import Curio
from hosts.damocles import Damocles
from hosts.host import Host, SectorHost, Task
from hosts.lotus import LotusSealing, Miner
from hosts.lotus_posts import LotusPosts
from oracle.checks import Oracle
from oracle.ledger import is_proof
from oracle.signs import Signs
from rig import faults
from rig.faults import Outage
from rules import Breach, Rule
from samples import Kind
from stories.service import await_preloading
from waiting import NOTICE_SECONDS, PROOF_SECONDS

# Storage with one of these has lost its sectors, as far as their reader can tell.
LASTING = (Manner.FAILS, Manner.HANGS, Manner.VANISHES)


class HostStory:
    def __init__(self, oracle: Oracle, host: Host) -> None:
        self.oracle, self.host, self.case = oracle, host, oracle.case
        self.service = oracle.service
        # The tasks that must get a proof.
        self.tasks: list[Task] = []
        oracle.invariants.append(self.hears_only_proofs)

    def hears_only_proofs(self) -> None:
        for task in self.tasks:
            answer = task.answer
            if answer and (answer.error or answer.faulty_sectors or not is_proof(answer.proof)):
                raise Breach(Rule.HOSTS, f"a sound task gets {answer}")

    def send(self) -> Task:
        self.tasks.append(self.host.send())
        return self.tasks[-1]

    def are_answered(self, rule: Rule, *tasks: Task) -> None:
        what = f"the tasks {[task.mark for task in tasks]} are answered"
        self.oracle.require(rule, what, lambda: all(task.answer for task in tasks), PROOF_SECONDS)
        self.hears_only_proofs()

    def asks_for_tasks(self, rule: Rule, asks: bool) -> None:
        what = f"the worker asks for {'' if asks else 'no '}tasks"
        self.oracle.expect(rule, {what: lambda: self.host.asks_for_tasks() in (asks, None)})

    def start_host(self) -> None:
        self.host.start()
        self.asks_for_tasks(Rule.STAGING, True)

    def hold_task(self, is_running: bool) -> Task:
        """Sends a task whose job stays running, or waits for a paused prover."""
        if is_running:
            self.service.freeze_workers()
        else:
            self.service.pause_prover()
        task, host = self.send(), self.host

        def is_held() -> bool:
            return any(job["status"] == "running" or not is_running for job in self.service.jobs())

        self.oracle.require(Rule.STAGING, "the service holds the task's job", is_held)
        if isinstance(host, LotusSealing):
            self.oracle.require(Rule.STAGING, "the call is stored", lambda: host.has_stored(task))
        return task

    def release(self) -> None:
        if self.service.must_answer:
            self.service.resume_prover()
            self.service.thaw_workers()

    def strike(self) -> Outage:
        self.oracle.note_loaded_keys()
        host, manner = self.host, self.case.manner
        if self.case.dependency is Dependency.WORKER_DISK and isinstance(host, LotusSealing):
            return faults.strike_disk(host.disk, manner, host.data)
        is_of_sectors = self.case.dependency in (Dependency.STORAGE, Dependency.INDEX)
        if is_of_sectors and isinstance(host, SectorHost):
            return host.strike_storage()
        return faults.strike(self.oracle.rig)

    def strike_at_moment(self) -> Outage:
        host, moment = self.host, self.case.moment
        if moment is Moment.START:
            if isinstance(host, LotusSealing):
                self.start_host()
                self.hold_task(is_running=False)
                host.process.kill()
            outage = self.strike()
            host.start()
        else:
            self.start_host()
            if moment is not Moment.ARRIVES:
                self.hold_task(is_running=moment is not Moment.WAITS)
            if moment is Moment.DRAINS and isinstance(host, Miner):
                # After this heartbeat, the worker must reckon with the miner's calls for 15 s.
                host.asks_for_tasks()
                host.process.terminate()
                self.oracle.require(Rule.HOSTS, "it takes no tasks", lambda: not host.offers_kind())
            outage = self.strike()
        self.release()
        return outage

    def end_input(self) -> None:
        """damocles stops a processor by closing its input, so that comes after the last task."""
        if self.case.moment is Moment.DRAINS and isinstance(self.host, Damocles):
            self.host.close_input()

    def bear_sick_storage(self, outage: Outage, host: SectorHost) -> None:
        """Only a sector on the sick storage may be faulty, and only if the fault lasts."""
        oracle, manner = self.oracle, self.case.manner
        unaffected = list(self.tasks)
        exposed = host.send() if manner in LASTING else self.send()
        oracle.has_struck(outage)
        self.tasks.append(host.send_safe_post())
        self.end_input()
        self.are_answered(Rule.HOSTS, *unaffected, self.tasks[-1])
        if manner is Manner.TURNS_READ_ONLY:
            self.are_answered(Rule.HOSTS, exposed)
        if manner in LASTING:
            self.are_answered(Rule.HOSTS, exposed)
            answer = exposed.answer
            assert answer
            if self.case.kind is Kind.WINDOW:
                is_blamed = answer.faulty_sectors == [host.exposed_sector]
            else:
                is_blamed = f"sector {host.exposed_sector}" in (answer.error or "")
            oracle.check(Rule.HOSTS, is_blamed, f"a task with a lost sector gets {answer}")

    def bear_fault(self, outage: Outage) -> None:
        """The host gets its proofs if the service can make them. Else each task waits."""
        oracle, host, case = self.oracle, self.host, self.case
        # Lotus sends the tasks that it has ready, whatever the worker's state.
        newest = self.send()
        self.end_input()
        oracle.has_struck(outage)
        can_prove = oracle.outlook.can_prove(case.kind)
        if case.moment is Moment.DRAINS and isinstance(host, LotusSealing):
            # A worker stays for a call that is only in its memory, until it has delivered that.
            oracle.exits(host.process, {0}, PROOF_SECONDS if can_prove else NOTICE_SECONDS)
        elif can_prove:
            # A call of the process before may be on the sick disk.
            is_stored = (case.moment, case.dependency) == (Moment.START, Dependency.WORKER_DISK)
            self.are_answered(Rule.HOSTS, *([newest] if is_stored else self.tasks))
            self.asks_for_tasks(Rule.HOSTS, case.moment is not Moment.DRAINS)
        else:
            wanted: Signs = {
                f"the task {task.mark} waits": functools.partial(self.waits, task)
                for task in self.tasks
            }
            oracle.expect(Rule.SAYS_WHY, wanted, PROOF_SECONDS)
            # A service whose queue is full is still ready for PoSts.
            is_full = (case.dependency, case.manner) == (Dependency.SERVICE, Manner.FILLS)
            self.asks_for_tasks(Rule.HOSTS, is_full and case.kind.is_post)

    def waits(self, task: Task) -> bool:
        """A sick store may still take the end of a job that it had before the fault."""
        may_end = task is not self.tasks[-1] and self.oracle.outlook.store_fault is not None
        return self.host.has_met_trouble(task) or (may_end and task.answer is not None)

    def run(self) -> None:
        oracle, host, case = self.oracle, self.host, self.case
        self.service.start()
        await_preloading(oracle)
        outage = self.strike_at_moment()
        if case.dependency is Dependency.STORAGE and isinstance(host, SectorHost):
            self.bear_sick_storage(outage, host)
        else:
            self.bear_fault(outage)

        outage.mend()
        self.release()
        if case.moment is Moment.DRAINS and isinstance(host, LotusSealing):
            host.start()
        self.are_answered(Rule.RECOVERS, *self.tasks)
        if case.moment is Moment.DRAINS and isinstance(host, SectorHost):
            oracle.exits(host.process, {0}, NOTICE_SECONDS)
            return
        self.asks_for_tasks(Rule.RECOVERS, True)
        bad = host.send(is_bad=True)
        self.are_answered(Rule.RECOVERS, self.send())
        self.are_answered(Rule.BAD_INPUT, bad)
        oracle.check(Rule.BAD_INPUT, bad.answer and bad.answer.error, f"it gets {bad.answer}")


def run(oracle: Oracle) -> None:
    hosts: dict[Deployment, type[LotusSealing | LotusPosts | Damocles | Curio]] = {
        Deployment.LOTUS: LotusPosts if oracle.case.kind.is_post else LotusSealing,
        Deployment.PROCESSOR: Damocles,
        Deployment.CURIO: Curio,
    }
    HostStory(oracle, hosts[oracle.case.deployment](oracle.rig)).run()
