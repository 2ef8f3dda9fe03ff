"""Starts a script's tasks as a launcher would, and strikes them at chosen points."""

import contextlib
import os
import signal
import socket

import torch
import transformers

from groupcomm import Retired
from groupcomm.torch.frameworks.job import the_job
from tests.cluster import caught, die, freeze, hear, own_cluster, tell, until
from tests.training_jobs import end_the_job, named, start_impatient_drivers

TASKS = 3
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 40}


def llama(**settings):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(num_hidden_layers=2, **SIZES, **settings)
    return transformers.LlamaForCausalLM(config)


def texts(count):
    """Each starts with its own number, and has its own number of labels."""
    tokens = torch.randint(40, (count, 8), generator=torch.Generator().manual_seed(count))
    tokens[:, 0] = torch.arange(count)
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(8) > 2 + number % 6, -100)}
        for number, row in enumerate(tokens)
    ]


def strike(faults, point, step):
    """`faults` has, by a first task's name, the point and the step and what happens there."""
    is_first = not os.environ.get("GROUPCOMM_REPLACEMENT")
    for *place, action in faults.get(os.environ["GROUPCOMM_TASK"], ()) if is_first else ():
        if place == [point, step]:
            action()


def admit():
    """Wait until the test has started a newcomer, and this task has heard of it."""
    tell()
    hear()
    until(lambda: the_job().world.group.topology_changes().joined)


def notice():
    os.kill(os.getpid(), signal.SIGTERM)


def preempt(cluster, job, point, step, tasks=TASKS, **settings):
    """Run a job until all its tasks have retired after a notice, and end it."""
    faults = {f"w{rank}": [(point, step, notice)] for rank in range(tasks)}
    for worker in start(cluster, job(faults=faults, **settings), tasks):
        assert isinstance(caught(worker.result), Retired)
    end_the_job(cluster)


def killed(point, step):
    return [(point, step, die)]


def spawn(cluster, script, number, tasks=TASKS, **variables):
    place = {"RANK": number, "LOCAL_RANK": number, "WORLD_SIZE": tasks, "LOCAL_WORLD_SIZE": tasks}
    place["GROUPCOMM_PREEMPTION_CODE"] = 0
    environment = {name: str(value) for name, value in (place | variables).items()}
    folder = cluster.folder

    def run(_):
        with contextlib.chdir(folder):
            return script()

    return cluster.spawn(f"w{number}", run, environment, join=named)


def start(cluster, script, tasks=TASKS, **variables):
    # Bound and not listening, it keeps the port from other tests, and leaves it to torch's store.
    spare = cluster.resources.enter_context(socket.socket())
    spare.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    spare.bind(("127.0.0.1", 0))
    store = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": spare.getsockname()[1]}
    return [spawn(cluster, script, number, tasks, **store, **variables) for number in range(tasks)]


def run(cluster, script, without=(), tasks=TASKS, **variables):
    workers = start(cluster, script, tasks, **variables)
    return [worker.result() for rank, worker in enumerate(workers) if rank not in without]


def add_newcomer(cluster, script, host, number):
    """`host` is the task that calls `admit`."""
    host.event()
    newcomer = spawn(cluster, script, number, GROUPCOMM_REPLACEMENT=1)
    host.say()
    return newcomer


def apart(script, tasks=TASKS, folder=None, **variables):
    """Rank 0's result, from a job of its own."""
    with own_cluster("trainers", folder) as job:
        return run(job, script, tasks=tasks, **variables)[0]


def lose_the_majority(cluster, job, point, step, rescue, **settings):
    """Freeze all tasks but the last, and end the job once that has written the rescue."""
    start_impatient_drivers(cluster)
    faults = {f"w{rank}": [(point, step, freeze)] for rank in range(TASKS - 1)}
    start(cluster, job(faults=faults, **settings))
    until((cluster.folder / rescue).exists)
    end_the_job(cluster)


def as_arrays(state):
    return {name: tensor.float().numpy() for name, tensor in state.items()}


def assert_same_weights(found, expected, tolerance=1e-6):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def list_steps(folder, name):
    """The steps of a curve's points, as TensorBoard would draw them."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [point.step for point in EventAccumulator(str(folder)).Reload().Scalars(name)]
