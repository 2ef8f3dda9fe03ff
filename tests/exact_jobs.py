"""Exact runs of a small Llama and a small Mixtral, with dropout and clipping."""

import functools

import torch
import transformers
from torch.distributed.fsdp import fully_shard

from groupcomm.torch import Training
from tests import accelerator
from tests.cluster import own_cluster
from tests.training_jobs import KINDS, named

STEPS = 6
SIZES = {"hidden_size": 20, "intermediate_size": 37, "num_attention_heads": 2, "vocab_size": 41}
TEXTS = torch.randint(41, (53, 9), generator=torch.Generator().manual_seed(0))


def make_model(name, dtype):
    """It runs the same kernels on the pretend device, which shares only the CPU's first draw."""
    sizes = SIZES | {"num_hidden_layers": 2, "num_key_value_heads": 2, "use_cache": False}
    if name == "llama":
        config = transformers.LlamaConfig(**sizes)
    else:
        config = transformers.MixtralConfig(num_local_experts=7, output_router_logits=True, **sizes)
    kernels = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_config(config, **kernels)
    model.model.norm = torch.nn.Sequential(torch.nn.Dropout(0.5), model.model.norm)
    return model.to(getattr(torch, dtype))


def make_training(kind, name="llama", dtype="float32", **options):
    def build(mesh):
        model = make_model(name, dtype)
        for part in (*model.model.layers, model) if kind != "replicated" else ():
            fully_shard(part, mesh=mesh)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=3e-3)}

    if options.get("backend") == "pretend":
        accelerator.install()
        options["backend"] = None
    sizes = {"global_batch": 14, "micro_batch": 2, "backend": "groupcomm", "exact": True}
    return Training(build, TEXTS, **sizes | KINDS[kind] | options)


def run_step(step, reach=lambda *_: None):
    with step:
        for tokens in step.batches:
            loss = step.model(tokens, labels=tokens).loss
            reach("forward", step, loss)
            step.backward(loss, weight=tokens.float().mean() / 7)
        torch.nn.utils.clip_grad_norm_(step.model.parameters(), 1.0)
        step.optimizer.step()
        reach("stepped", step, None)


def job(kind, faults=(), steps=STEPS, every_time=None, **options):
    """`faults` maps a task, a point and a step to what happens there, the first time only.

    The job returns its digest, with its last loss and an evaluation, and the steps attempted.
    """

    def work(task):
        pending, attempts = dict(faults), []

        def reach(point, step, loss):
            pending.pop((task, point, step.number), lambda: None)()
            if every_time:
                every_time(task, point, step, loss)

        training = make_training(kind, **options)
        for step in training.steps(steps):
            attempts.append(step.number)
            run_step(step, reach)
            reach("between", step, None)
        held_out = training.evaluate(lambda model, x: model(x, labels=x).loss.exp(), TEXTS[:13])
        return (training.digest(), held_out), attempts

    return work


def apart(work, tasks=1):
    """The first task's result, from a job of its own."""
    with own_cluster("trainers") as cluster:
        return cluster.run(tasks, work, join=named)[0]


@functools.cache
def alone(steps=STEPS, **options):
    return apart(job("replicated", steps=steps, **options))[0]
