"""A job: the groups and configured operators that a driver serves."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from groupcomm.core.names import check_choice, check_count, check_name, suggest
from groupcomm.errors import ArgumentError

JOB_FORMAT = 1
KINDS = ("broadcast", "reduce", "scatter", "gather")
TOPOLOGIES = ("auto", "flat", "tree")
OPS = ("sum", "prod", "min", "max", "mean", "and", "or", "xor")
FUNCTION_NAME = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")


@dataclass(frozen=True)
class OperatorSpec:
    """One configured operator. `op` belongs to a reduce, and `fanout` shapes a tree."""

    kind: str
    root: str
    topology: str = "auto"
    fanout: int = 2
    op: str = "sum"

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, KINDS)
        check_name("root", self.root)
        check_choice("topology", self.topology, TOPOLOGIES)
        check_count("fanout", self.fanout)
        if self.op not in OPS and not FUNCTION_NAME.fullmatch(str(self.op)):
            raise ArgumentError(
                f"op must be one of {', '.join(OPS)} or 'package.module:function', "
                f"not {self.op!r}{suggest(str(self.op), OPS)}"
            )
        if self.op != "sum" and self.kind != "reduce":
            raise ArgumentError(f"op belongs to a reduce, not to a {self.kind}")


@dataclass(frozen=True)
class GroupSpec:
    """One group: how many tasks it needs to start, and its operators by name."""

    min_tasks: int | None = None
    operators: Mapping[str, OperatorSpec] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.min_tasks is not None:
            check_count("min_tasks", self.min_tasks)
        _check_table("operators", self.operators, OperatorSpec)


@dataclass(frozen=True)
class Job:
    """Groups by name. Tasks may also found groups that the job does not list."""

    groups: Mapping[str, GroupSpec] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_table("groups", self.groups, GroupSpec)


def _check_table(what: str, table: object, entry_type: type) -> None:
    if not isinstance(table, Mapping) or not all(isinstance(e, entry_type) for e in table.values()):
        raise ArgumentError(f"{what} must map names to {entry_type.__name__}, not {table!r:.200}")
    for name in table:
        check_name(f"a name in {what}", name)
