"""Works out the resources that each task of a group needs, from the steps in the job file."""

from dataclasses import dataclass

from groupcomm.config.job import GroupSpec, Job
from groupcomm.config.units import read_bytes, read_seconds, show_bytes
from groupcomm.protocol.messages import Resources


@dataclass(frozen=True)
class Needs:
    """What one task needs in order to run all of its group's steps. 0 means unstated."""

    cpus: float
    memory: int
    disk: int
    seconds: float

    def unmet_by(self, resources: Resources) -> list[str]:
        """Return a phrase for each need that a task with these resources does not meet."""
        comparisons = (
            ("CPUs", self.cpus, resources.cpus, "{:g}".format),
            ("of memory", self.memory, resources.memory, show_bytes),
            ("of free disk", self.disk, resources.disk, show_bytes),
        )
        return [
            f"{show(needed)} {what}, and it has {show(present)}"
            for what, needed, present, show in comparisons
            if present < needed
        ]


def needs_of(job: Job, group: str) -> Needs:
    """Return the most that any of the group's steps needs, and the time for all of them."""
    steps = [job.steps[name] for name in job.groups.get(group, GroupSpec()).steps]
    return Needs(
        max((step.cpus for step in steps), default=0),
        max((read_bytes("memory", step.memory) for step in steps), default=0),
        max((read_bytes("disk", step.disk) for step in steps), default=0),
        max(
            read_seconds("time_limit", job.time_limit),
            sum(read_seconds("time", step.time) for step in steps),
        ),
    )
