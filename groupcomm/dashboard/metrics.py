"""The driver's status as Prometheus metrics."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

_STATES = ("waiting", "running", "idle", "retiring", "finished", "failed", "evicted")
_MEMBER_METRICS: dict[str, tuple[Any, str, str]] = {
    "calls": (CounterMetricFamily, "calls", "Calls or rounds made"),
    "bytes_sent": (CounterMetricFamily, "sent_bytes", "Bytes sent to other tasks"),
    "bytes_received": (CounterMetricFamily, "received_bytes", "Bytes received from other tasks"),
    "seconds_waited": (CounterMetricFamily, "waited_seconds", "Time spent waiting for others"),
    "memory_used": (GaugeMetricFamily, "memory_used_bytes", "Resident memory"),
    "uptime": (GaugeMetricFamily, "uptime_seconds", "The age of the task's process"),
    "call_latency": (GaugeMetricFamily, "call_latency_seconds", "The wait in a recent call"),
}
_TRAINING_METRICS: dict[str, tuple[Any, str, str]] = {
    "step": (GaugeMetricFamily, "step", "The steps that are done"),
    "steps": (GaugeMetricFamily, "steps", "The steps that the run is to make"),
    "loss": (GaugeMetricFamily, "loss", "The last step's loss"),
    "step_seconds": (GaugeMetricFamily, "step_seconds", "The median time of the last steps"),
    "step_age": (GaugeMetricFamily, "step_age_seconds", "The time since the last new step"),
    "seconds_left": (GaugeMetricFamily, "left_seconds", "The time left at the present pace"),
    "useful_share": (GaugeMetricFamily, "useful_ratio", "The share of time not lost to incidents"),
    "checkpoint.step": (GaugeMetricFamily, "checkpoint_step", "The last checkpoint's step"),
    "checkpoint.age": (GaugeMetricFamily, "checkpoint_age_seconds", "The last checkpoint's age"),
    "snapshot.step": (GaugeMetricFamily, "snapshot_step", "The last snapshot's step"),
    "snapshot.age": (GaugeMetricFamily, "snapshot_age_seconds", "The last snapshot's age"),
    "faults": (CounterMetricFamily, "faults", "The run's faults"),
    "lost_seconds": (GaugeMetricFamily, "lost_seconds", "The time that incidents have cost"),
    "lost_steps": (GaugeMetricFamily, "lost_steps", "The steps that were computed again"),
}


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"groupcomm_{name}", meaning, labels=["group", *labels])


class _StatusCollector(Collector):
    """Yields the metrics of one snapshot of the driver's groups."""

    def __init__(self, groups: dict[str, Any]) -> None:
        self._groups = groups

    def collect(self) -> Iterator[Metric]:
        version = _gauge("version", "Rises with each change of members")
        members = _gauge("members", "The group's size")
        repairing = _gauge("repairing", "1 while the driver awaits reports")
        no_majority = _gauge("no_majority", "1 while the group waits for a majority")
        tasks = _gauge("tasks", "Tasks by state, with those that ended lately", "state")
        straggler = _gauge("task_straggler", "1 for the task that the others wait for", "task")
        outcome = _gauge("outcome", "1 for the way in which the group has ended", "outcome")
        silent = _gauge("task_silent", "1 while the driver does not hear from the task", "task")
        families = {
            key: kind(f"groupcomm_task_{name}", meaning, labels=["group", "task"])
            for key, (kind, name, meaning) in _MEMBER_METRICS.items()
        }
        for name, group in self._groups.items():
            version.add_metric([name], group["version"])
            members.add_metric([name], len(group["members"]))
            repairing.add_metric([name], group["repairing"])
            no_majority.add_metric([name], bool(group["no_majority"]))
            if group["outcome"]:
                outcome.add_metric([name, group["outcome"]], 1)
            states = Counter(task["state"] for task in group["tasks"].values())
            for state in _STATES:
                tasks.add_metric([name, state], states[state])
            for task in group["members"]:
                straggler.add_metric([name, task], task == group["straggler"])
                silent.add_metric([name, task], group["tasks"][task]["silent"])
                for key, family in families.items():
                    family.add_metric([name, task], group["tasks"][task][key])
        yield from (version, members, repairing, no_majority, tasks, straggler, silent, outcome)
        yield from families.values()
        yield from self._collect_training()
        yield from self._collect_network()
        yield from self._collect_rounds()

    def _collect_training(self) -> Iterator[Metric]:
        runs = {name: group["training"] for name, group in self._groups.items()}
        runs |= {
            n: run | {"loss": math.nan}
            for n, run in runs.items()
            if run and not run["is_loss_finite"]
        }
        for path, (kind, name, meaning) in _TRAINING_METRICS.items():
            family = kind(f"groupcomm_training_{name}", meaning, labels=["group"])
            for group, value in runs.items():
                for key in path.split("."):
                    value = value and value[key]
                if value is not None:
                    family.add_metric([group], value)
            yield family
        last = _gauge("training_incident_step", "The step of the last incident of a kind", "kind")
        for group, run in runs.items():
            for kind, step in (
                {i["kind"]: i["step"] for i in run["incidents"]}.items() if run else ()
            ):
                last.add_metric([group, kind], step)
        yield last

    def _collect_rounds(self) -> Iterator[Metric]:
        """Of the latest round of each name."""
        duration = _gauge("round_duration_seconds", "How long the round took", "round")
        count = _gauge("round_contributors", "The sites whose replies counted", "round")
        seconds = _gauge("round_site_seconds", "How long a site's reply took", "round", "site")
        missing = _gauge("round_missing", "1 for a missing site", "round", "site", "reason")
        for name, group in self._groups.items():
            for title, last in {each["name"]: each for each in group["rounds"]}.items():
                duration.add_metric([name, title], last["duration"])
                count.add_metric([name, title], last["contributor_count"])
                for site, taken in last["times"].items():
                    seconds.add_metric([name, title, site], taken)
                for site, reason in last["missing"].items():
                    missing.add_metric([name, title, site, reason], 1)
        yield from (duration, count, seconds, missing)

    def _collect_network(self) -> Iterator[Metric]:
        region = _gauge("task_region", "1 for the task's region", "task", "region")
        slow_host = _gauge("task_slow_host", "1 if all its host's links are slow", "task")
        relay = _gauge("task_relay", "1 for its relay to the driver", "task", "relay")
        rate = _gauge("link_bytes_per_second", "A link's rate", "task", "peer")
        slow = _gauge("link_slow", "1 for a slow link", "task", "peer")
        link_relay = _gauge("link_relay", "1 for a link's relay", "task", "peer", "relay")
        for name, group in self._groups.items():
            for each in group["regions"]:
                on_slow_hosts = set(each["slow"])
                for task in each["tasks"]:
                    region.add_metric([name, task, each["name"]], 1)
                    slow_host.add_metric([name, task], task in on_slow_hosts)
            for task in group["members"]:
                if through := group["tasks"][task]["relay"]:
                    relay.add_metric([name, task, through], 1)
            for link in group["links"]:
                slow.add_metric([name, *link["tasks"]], link["slow"])
                if link["rate"]:
                    rate.add_metric([name, *link["tasks"]], link["rate"])
                if link["relay"]:
                    link_relay.add_metric([name, *link["tasks"], link["relay"]], 1)
        yield from (region, slow_host, relay, rate, slow, link_relay)


def exposition(status: dict[str, Any]) -> bytes:
    """Return the driver's status in Prometheus's text format."""
    groups = {n: each for n, each in status["groups"].items() if n not in status["standing_by"]}
    return generate_latest(_StatusCollector(groups))
