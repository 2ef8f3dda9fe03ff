"""A launcher's last report may reach the driver before its dead task's connection has closed."""

import groupcomm
from groupcomm.protocol.messages import Command, LauncherReport
from groupcomm.transport.processes import own_process


def test_a_launcher_that_leaves_is_asked_about_its_tasks_that_still_seem_alive():
    def ask_about(task, state):
        report = LauncherReport("id", "train.py", (task,), 1, 0, state=state, ranks=(0,))
        return list(first._obey(Command("launch", launcher=report))["doubted"])

    with (
        groupcomm.Driver() as first,
        groupcomm.Driver() as second,
        groupcomm.join([first.address, second.address], task="w0", min_tasks=1) as group,
    ):
        assert ask_about("w0", "running") == ask_about("another", "left") == []
        assert ask_about("w0", "left") == [own_process()]
        assert group.allreduce(1) == 1
