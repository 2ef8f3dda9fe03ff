"""Checks that all tasks have stepped their optimizers alike, without which replicas would drift."""

from groupcomm.errors import CollectiveMismatch

OptimizerReport = tuple[dict[str, int], str]  # the steps of each optimizer, and the learning rates


def check_optimizers(reports: dict[str, OptimizerReport]) -> None:
    """Raise `CollectiveMismatch` unless the tasks' reports of one step agree."""
    calls = {
        task: ", ".join(f"{count} of {name}.step()" for name, count in sorted(steps.items()))
        or "none"
        for task, (steps, _) in reports.items()
    }
    if len(examples := {made: task for task, made in calls.items()}) > 1:
        cases = "; ".join(f"{task} made {made}" for made, task in examples.items())
        raise CollectiveMismatch(
            f"the tasks disagree on stepping an optimizer: {cases}. Decide by what all have alike, "
            "such as step.number, step.loss or the gradients",
            calls,
        )
    rates = {task: own for task, (_, own) in reports.items()}
    if len(set(rates.values())) > 1:
        one, other, *_ = sorted(set(rates.values()))
        raise CollectiveMismatch(
            f"the tasks' learning rates differ, as {one} and {other}: "
            "set them by what all have alike, such as step.loss",
            rates,
        )
