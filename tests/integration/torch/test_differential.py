"""Seeded random programs of torch.distributed calls and DDP options, on Gloo and on groupcomm.

Every rank draws the same program from the seed, and its own data from the seed and its rank. A
failure names the seed and the statement.
"""

import contextlib
import os
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from tests import slow

SEEDS = int(os.environ.get("DIFFERENTIAL_SEEDS", "40"))
Op = dist.ReduceOp
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int32, torch.int64, torch.uint8]


class Program:
    def __init__(self, seed, groups):
        self.draw = random.Random(seed)
        self.own = torch.Generator().manual_seed(seed * 100 + dist.get_rank())
        self.groups, self.results = groups, []

    def tensor(self, shape, dtype, strided=None):
        """Small whole numbers, so that every order of summation gives the same bits."""
        values = torch.randint(1, 4, shape, generator=self.own).to(dtype)
        strided = self.draw.random() < 0.3 if strided is None else strided
        if not (strided and values.dim()):
            return values
        if values.dim() > 1:
            return values.transpose(0, -1).contiguous().transpose(0, -1)
        return torch.stack([values, values], 1)[:, 0]

    def collective(self):
        draw = self.draw
        ranks, group = draw.choice(self.groups)
        size, root, dtype = len(ranks), draw.choice(ranks), draw.choice(DTYPES)
        shape = draw.choice([(), (1,), (7,), (2, 3), (4, 1, 2), (0,), (70_000,)])
        ops = [Op.SUM, Op.PRODUCT, Op.MIN, Op.MAX]
        op = draw.choice(ops if dtype.is_floating_point else [*ops, Op.BAND, Op.BOR, Op.BXOR])
        me, rows = dist.get_rank(), draw.randrange(1, 4)
        is_root, splits = me == root, [[draw.randrange(3) for _ in ranks] for _ in ranks]
        place = ranks.index(me) if me in ranks else 0

        def new(shape=shape):
            return self.tensor(shape, dtype, strided=False)

        def each():
            return [new() for _ in ranks]

        # Gloo is right for a strided tensor only where all of its memory takes part.
        mine = self.tensor(shape, dtype, strided=len(shape) > 1 and draw.random() < 0.5)
        arriving = [row[place] for row in splits]
        calls = {
            "all_reduce": lambda: (mine, op),
            "broadcast": lambda: (mine, root),
            "broadcast, reshaped": lambda: (new() if is_root else new().flatten(), root),
            "reduce": lambda: (mine, root, op),
            "all_gather": lambda: (each(), new()),
            "all_gather_into_tensor": lambda: (new((size * rows, 2)), new((rows, 2))),
            "gather": lambda: (new(), each() if is_root else None, root),
            "scatter": lambda: (new(), each() if is_root else None, root),
            "reduce_scatter": lambda: (new(), each(), op),
            "reduce_scatter_tensor": lambda: (new((rows, 2)), new((size * rows, 2)), op),
            "all_to_all_single": lambda: (new((size * rows, 2)), new((size * rows, 2))),
            "all_to_all_single, uneven": lambda: (
                *(new((sum(arriving), 2)), new((sum(splits[place]), 2))),
                *(arriving, splits[place]),
            ),
        }
        name = draw.choice(list(calls))
        ending = draw.choice(["blocking", "wait", "future", "barrier"])
        if name.startswith("reduce_scatter") and ending != "blocking":
            ending = "wait"  # Gloo delivers these only in `wait`
        if me not in ranks:
            return
        arguments = calls[name]()
        function = getattr(dist, name.partition(",")[0])
        work = function(*arguments, group=group, async_op=ending != "blocking")
        if ending == "wait":
            work.wait()
        elif ending == "future":
            work.get_future().wait()
        elif ending == "barrier":
            dist.barrier(group)
        result = arguments[1] if name == "gather" else arguments[0]
        self.results.append(
            (f"{name} {ending}", None if name == "reduce" and not is_root else result)
        )

    def objects(self):
        me, size = dist.get_rank(), dist.get_world_size()
        root = self.draw.randrange(size)
        mine, is_root = {"from": me, "text": "x" * self.draw.randrange(300) * me}, me == root
        everyone, box, share = [None] * size, [mine, me], [None]
        gathered = [None] * size if is_root else None
        dist.all_gather_object(everyone, mine)
        dist.broadcast_object_list(box, root)
        dist.gather_object(mine, gathered, root)
        dist.scatter_object_list(share, everyone[::-1] if is_root else None, root)
        self.results.append(("objects", repr((everyone, box, gathered, share))))

    def ring(self):
        me, size, dtype = dist.get_rank(), dist.get_world_size(), self.draw.choice(DTYPES)
        sent, received = (self.tensor((2, 3), dtype, strided=False) for _ in range(2))
        steps = (dist.isend, sent, (me + 1) % size), (dist.irecv, received, (me - 1) % size)
        for work in dist.batch_isend_irecv([dist.P2POp(*step) for step in steps]):
            work.wait()
        self.results.append(("ring", received))

    def training(self):
        draw, me = self.draw, dist.get_rank()
        unused, uneven = draw.random() < 0.3, draw.random() < 0.5
        options = {
            "find_unused_parameters": unused,
            "gradient_as_bucket_view": draw.random() < 0.5,
            "bucket_cap_mb": draw.choice([1e-4, 25]),
            "static_graph": not (unused or uneven) and draw.random() < 0.3,
        }
        hook = draw.choice([None, None, None, "allreduce", "late", "power"])
        hook = None if options["static_graph"] or (uneven and hook == "power") else hook
        if hook == "power":
            # On Gloo, its callbacks' calls race with a second bucket or the map of used parameters.
            options |= {"bucket_cap_mb": 25, "find_unused_parameters": (unused := False)}
        zero, every = draw.random() < 0.25, 1 if options["static_graph"] else draw.choice([1, 2])
        steps = [every * draw.randrange(4) if uneven else 4 for _ in range(dist.get_world_size())]
        steps[draw.randrange(len(steps))] = 4
        by_all = draw.random() < 0.5
        torch.manual_seed(draw.randrange(99) + me)
        model = Branches(normalised=draw.random() < 0.5).double()
        wrapped = DistributedDataParallel(model, **options)
        if unused and dist.get_backend() == "gloo":
            # torch leaves this uninitialized, and a rank with no inputs sends it.
            wrapped.reducer._get_local_used_map().zero_()
        if hook == "late" and not (uneven or unused):
            wrapped(torch.ones(2, 3).double(), True)
        if hook == "power":
            state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
            wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        elif hook:
            wrapped.register_comm_hook(None, default_hooks.allreduce_hook)
        zero = zero and not (uneven and every > 1)
        rates = {"lr": 0.1, "momentum": 0.5}
        optimizer = (
            ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, **rates)
            if zero
            else torch.optim.SGD(model.parameters(), **rates)
        )
        label = f"DDP {options} {hook=} {zero=} {every=} {steps=} {by_all=}"
        print(dist.get_backend(), label)  # the last line names a statement that raises
        joinables = [wrapped, optimizer] if zero else [wrapped]
        with Join(joinables, enable=uneven, divide_by_initial_world_size=by_all):
            for step in range(steps[me]):
                last = step % every == every - 1
                with contextlib.nullcontext() if last else wrapped.no_sync():
                    inputs = torch.randn(4, 3, generator=self.own).double()
                    wrapped(inputs, not unused or (step + me) % 3 == 0).square().mean().backward()
                if last:
                    optimizer.step()
                    optimizer.zero_grad()
        if hook == "power" and every == 1:
            assert state.p_memory_dict, "PowerSGD compressed nothing"
        self.results.append((label, list(model.state_dict().values())))

    def run(self):
        statements = [self.collective] * 12 + [
            self.objects,
            self.ring,
            self.training,
            self.training,
        ]
        for statement in self.draw.choices(statements, k=12):
            inferring = statement != self.training and self.draw.random() < 0.1
            with torch.inference_mode(inferring and statement == self.collective):
                statement()
        return self.results


class Branches(nn.Module):
    def __init__(self, normalised):
        super().__init__()
        self.first, self.optional, self.last = nn.Linear(3, 5), nn.Linear(5, 5), nn.Linear(5, 1)
        self.middle = nn.BatchNorm1d(5) if normalised else nn.Tanh()

    def forward(self, inputs, whole):
        hidden = self.middle(self.first(inputs))
        return self.last(self.optional(hidden) if whole else hidden)


@pytest.mark.parametrize("size", [slow(2), 3])
def test_random_programs_give_gloos_results(cluster, tmp_path, size):
    def no_group(driver, task, **_):
        os.environ["GROUPCOMM_DRIVER"] = driver
        return contextlib.nullcontext(int(task[1]))

    def task(rank):
        warnings.simplefilter("ignore", FutureWarning)
        results = {}
        for backend in ("gloo", "groupcomm"):
            dist.init_process_group(backend, f"file://{tmp_path}/store", rank=rank, world_size=size)
            everyone, some = list(range(size)), [0, size - 1]
            groups = [(everyone, None), (everyone, None), (some, dist.new_group(some))]
            seeds = range(1000 * size, 1000 * size + SEEDS)
            results[backend] = {seed: Program(seed, groups).run() for seed in seeds}
            dist.barrier()
            dist.destroy_process_group()
        for seed, right in results["gloo"].items():
            for (label, ours), (_, theirs) in zip(results["groupcomm"][seed], right, strict=True):
                where = f"seed {seed}, rank {rank}, {label}"
                if isinstance(theirs, str):
                    assert ours == theirs, where
                else:
                    note = lambda text, where=where: f"{where}: {text}"  # noqa: E731
                    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-10, msg=note)
        return sum(map(len, results["gloo"].values()))

    cluster.environment["GLOO_SOCKET_IFNAME"] = "lo"
    assert min(cluster.run(size, task, join=no_group)) > 6 * SEEDS
