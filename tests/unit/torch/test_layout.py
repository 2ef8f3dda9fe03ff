"""Which tasks train, and where their shards' mirrors are."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from groupcomm.torch.training.layout import assign_mirrors, lay_out


@settings(derandomize=True, max_examples=500)
@given(st.text("abc", min_size=1, max_size=12), st.none() | st.integers(1, 5))
def test_every_shard_outlives_any_task_and_any_host_of_several(places, shard_size):
    hosts = {f"w{rank}": ("machine", host) for rank, host in enumerate(places)}
    layout = lay_out(list(hosts), hosts, shard_size)
    assert len(layout.tasks) % layout.shard_size == 0
    assert len(hosts) - len(layout.tasks) < layout.shard_size
    mirrors, used = assign_mirrors(layout, hosts), Counter(hosts[task] for task in layout.tasks)
    for index in range(layout.shard_size):
        holders = {
            *layout.tasks[index :: layout.shard_size],
            layout.tasks[mirrors.get(index, index)],
        }
        assert len(holders) >= min(2, len(layout.tasks))
        assert len({hosts[task] for task in holders}) >= min(2, len(used))
    if 2 * max(used.values()) <= len(layout.tasks) or len(used) == 1:
        assert len(set(mirrors.values())) == len(mirrors)


@settings(derandomize=True, max_examples=300)
@given(
    st.lists(st.tuples(*map(st.sampled_from, ["AB", "abc"])), min_size=1),
    st.none() | st.integers(1, 5),
)
def test_every_shard_outlives_a_machine_with_all_of_its_pods(places, shard_size):
    hosts = {f"w{rank}": (machine, machine + pod) for rank, (machine, pod) in enumerate(places)}
    layout = lay_out(list(hosts), hosts, shard_size)
    mirrors, machines = assign_mirrors(layout, hosts), [hosts[task][0] for task in layout.tasks]
    for index in range(layout.shard_size):
        holders = {*machines[index :: layout.shard_size], machines[mirrors.get(index, index)]}
        assert holders == set(machines)
