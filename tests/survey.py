"""The driver's state machine with made-up machines, whose probes are answered from a function."""

from groupcomm.config.job import Job
from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.actions import SendMessage
from groupcomm.protocol.driver.registry import Registry


class MadeUpNetwork:
    """Task `wN` is on machine N, and `rate` takes two such numbers."""

    def __init__(self, rate):
        self.rate, self.now, self.probes, self.rounds = rate, 0.0, 0, 0
        self.driver = Registry(Job(), 10.0, lambda: "id", durable=False)

    def group(self, name="default"):
        return self.driver.groups[name].membership

    def regions(self, name="default"):
        """The numbers in each region, and those of the slow hosts."""
        found = self.group(name).view.regions
        slow = {int(task[1:]) for region in found for task in region.slow}
        return [[int(task[1:]) for task in region.tasks] for region in found], slow

    def join(self, numbers, group="default", label=lambda _: ""):
        for n in numbers:
            contact = m.Contact(f"10.0.{n // 256}.{n % 256}", 1, "", "", f"machine{n}", label(n))
            self.say(n, m.Hello(group, f"w{n}", contact, len(numbers)), group)
        self.settle()

    def say(self, number, message, group="default"):
        self.driver.received(f"{group} {number}", message, self.now)

    def reach_safe_point(self):
        group = self.group()
        settled = group.verdict.settled
        for name in group.view.names:
            report = m.Report(group.view.epoch, settled, call=settled + 1, admission=m.Admission())
            self.say(name[1:], report)
        self.settle()

    def settle(self):
        while probes := [
            (action.sessions[0], action.message)
            for action in self.driver.drain(self.now)
            if isinstance(action, SendMessage) and isinstance(action.message, m.Probe)
        ]:
            self.now, self.rounds = self.now + 0.12, self.rounds + 0.5
            self.probes += len(probes) / 2
            for session, probe in probes:
                rate = self.rate(int(session.split()[1]), int(probe.peer.name[1:]))
                self.driver.received(session, m.Measured(probe.number, rate), self.now)
