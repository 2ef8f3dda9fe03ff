"""Checks that all tasks have stepped their optimizers alike, without which replicas would drift."""

from groupcomm.errors import CollectiveMismatch

# The steps of each optimizer, the learning rates, and a hash of which parameters have state.
OptimizerReport = tuple[dict[str, int], str, int]


def check_optimizers(reports: dict[str, OptimizerReport]) -> None:
    """Raise `CollectiveMismatch` unless the tasks' reports of one step agree."""
    calls = {
        task: ", ".join(f"{count} of {name}.step()" for name, count in sorted(steps.items()))
        or "none"
        for task, (steps, *_) in reports.items()
    }
    if len(examples := {made: task for task, made in calls.items()}) > 1:
        cases = "; ".join(f"{task} made {made}" for made, task in examples.items())
        raise CollectiveMismatch(
            f"the tasks disagree on stepping an optimizer: {cases}. Decide by what all have alike, "
            "such as step.number, step.loss or the gradients",
            calls,
        )
    rates = {task: own for task, (_, own, _) in reports.items()}
    if len(set(rates.values())) > 1:
        one, other, *_ = sorted(set(rates.values()))
        raise CollectiveMismatch(
            f"the tasks' learning rates differ, as {one} and {other}: "
            "set them by what all have alike, such as step.loss",
            rates,
        )
    if len({owners for *_, owners in reports.values()}) > 1:
        raise CollectiveMismatch(
            "the tasks' optimizers keep state for different parameters, as a distributed Muon or "
            "ZeRO does, and a lost task would take its part with it: use the optimizer's form for "
            "a single device"
        )
