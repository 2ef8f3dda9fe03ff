"""The drivers, and each task's connection to each of them."""

from collections import deque

from groupcomm.protocol import messages as m
from groupcomm.protocol.driver.actions import SendMessage, Store
from groupcomm.protocol.driver.registry import Registry
from tests.simulation import workload

HEARTBEAT = 2.0


class Driver:
    """An address. `registry` is the process that runs there, if one does."""

    def __init__(self, world, place):
        self.world, self.place = world, place
        self.registry, self.records, self.frozen = None, [], False
        self.start()

    def __repr__(self):
        return f"D{self.place}"

    def start(self):
        world = self.world
        if not self.registry:
            self.registry = Registry(workload.JOB, HEARTBEAT, world.new_id, self.records)
            self.registry.drain(world.now - 10 * (not world.tasks))

    def group(self):
        return self.registry and self.registry.groups["default"].membership

    def channels(self):
        return [task.channels[self.place] for task in self.world.tasks.values()]

    def act(self):
        world = self.world
        if not self.registry or self.frozen:
            return
        for action in self.registry.drain(world.now):
            if isinstance(action, Store):
                self.records = [action.record]
            elif isinstance(action, SendMessage):
                world.see_message(action.message)
                for session in action.sessions:
                    channel = world.tasks[session].channels[self.place]
                    if channel.is_open:
                        channel.down.append(action.message)
        world.judge.see_view(self.group().view, self.group().verdict, world.task_of)

    def kill(self):
        """What it had sent may be lost with it: a crash between deciding and sending."""
        self.registry, self.frozen = None, False
        for channel in self.channels():
            while channel.down and channel.reaches_task() and self.world.random.random() < 0.5:
                channel.to_task()
            channel.hang_up()


class Channel:
    """`is_open` is the driver's belief, and `is_up` the task's."""

    def __init__(self, task, driver):
        self.task, self.driver, self.world = task, driver, task.world
        self.up, self.down = deque(), deque()
        self.is_open = self.is_up = self.is_blocked = self.is_refused = False

    def is_whole(self):
        cut_off = self.world.cut_off
        return not self.is_blocked and (self.task in cut_off) == (self.driver in cut_off)

    def reaches_task(self):
        return self.task.is_awake() and self.is_whole()

    def add_moves(self, moves):
        task, driver = self.task, self.driver
        is_idle = self.is_up and self.is_open and not (self.up or self.down or task.ended)
        if is_idle and not self.world.rejects:
            return
        is_rejected = self.world.rejects and not self.is_whole()
        hears_resets = self.reaches_task() or (is_rejected and task.is_awake())
        if is_rejected and self.is_open and not driver.frozen:
            moves.append(self.close)
        if self.is_up and (is_rejected or not self.is_open) and hears_resets:
            moves.append(self.notice_loss)
        elif is_rejected or not driver.registry:
            if not (self.is_refused or self.is_up) and hears_resets:
                moves.append(self.refuse)
        elif self.is_whole():
            if self.is_open and not driver.frozen and (self.up or task.ended):
                moves.append(self.to_driver if self.up else self.close)
            if task.ended and task.has_launcher and not driver.frozen and self.is_in_doubt():
                moves.append(self.report_death)
            if self.down and task.is_awake():
                moves.append(self.to_task)
            if not (self.is_up or driver.frozen) and task.is_awake():
                moves.append(self.connect)

    def is_in_doubt(self):
        return self.task.session in self.driver.registry.groups["default"].members_in_doubt()

    def report_death(self):
        self.driver.registry.confirm_deaths(self.task.session.__eq__)
        self.driver.act()

    def send(self, message):
        if self.is_open:
            self.up.append(message)

    def connect(self):
        self.is_open = self.is_up = True
        self.is_refused = False
        self.task.follower.connected(self.driver.place)

    def refuse(self):
        self.is_refused = True
        self.task.follower.disconnected(self.driver.place, is_absent=True)

    def notice_loss(self):
        self.is_up, self.task.runnable = False, True
        self.task.follower.disconnected(self.driver.place)

    def hang_up(self):
        self.is_open = False
        self.up.clear()
        self.down.clear()

    def close(self):
        """The driver finds the connection closed, just as if the task had died."""
        if self.is_open:
            self.hang_up()
            self.driver.registry.disconnected(self.task.session, self.world.now, closed=True)
            self.driver.act()

    def drop(self):
        """The driver gives up on a connection that is not back within the heartbeat timeout."""

        def give_up():
            if self.driver.frozen:
                self.world.later(HEARTBEAT, give_up)
            elif self.driver.registry is registry and not self.is_open:
                registry.disconnected(self.task.session, self.world.now, closed=False)

        if self.is_open and (registry := self.driver.registry):
            self.world.later(HEARTBEAT, give_up)
        self.hang_up()

    def miss_heartbeat(self):
        """Each end that is awake gives the other up. Only a driver hangs up."""
        task, driver = self.task, self.driver
        is_broken = not self.is_whole()
        if self.is_open and (task.frozen or is_broken) and driver.registry and not driver.frozen:
            self.hang_up()
            driver.registry.disconnected(task.session, self.world.now, closed=False)
        if self.is_up and (driver.frozen or is_broken) and task.is_awake():
            self.notice_loss()
        if self.is_refused and is_broken and task.is_awake() and not self.world.rejects:
            self.is_refused = False
            self.notice_loss()

    def to_task(self):
        world, task = self.world, self.task
        if not self.is_up:
            self.connect()
        message = self.down.popleft()
        world.trace(f"{world.now:.2f} {task} <- {self.driver}", message)
        if task.follower.receive(self.driver.place, message) and isinstance(message, m.Probe):
            peer = world.task_of(message.peer)
            is_cut = peer.ended or {task, peer} == world.broken_link
            rate = 0 if is_cut else world.geography.rate(task.machine, peer.machine)
            task.post(m.Measured(message.number, rate))
        task.runnable = True

    def to_driver(self):
        world, task, driver = self.world, self.task, self.driver
        message = self.up.popleft()
        world.trace(f"{world.now:.2f} {task} -> {driver}", message)
        if not any(other.outcome for other in world.tasks.values()):
            world.heard[type(message)] += 1
        if isinstance(message, m.Hello) and message.presence:
            world.was_sought |= message.presence.seeks
        driver.registry.received(task.session, message, world.now)
        driver.act()

    def probe_soon(self):
        """A sole driver that has restarted finds out that a dead member's port is closed."""

        def probe():
            if self.driver.registry and self.task.ended and not self.is_open:
                self.driver.registry.disconnected(self.task.session, self.world.now, closed=True)

        if len(self.world.drivers) == 1:
            self.world.later(0.5, probe)
