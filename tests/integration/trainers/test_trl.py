"""TRL's trainers through a loss, beside the stock classes on Gloo."""

import functools
import importlib

import pytest
import transformers

from tests import slow
from tests.integration.trainers import jobs, trl_jobs
from tests.integration.trainers.jobs import as_arrays, assert_same_weights

NAMES = {"sft": "SFT", "dpo": "DPO", "reward": "Reward", "grpo": "GRPO"}
TIMES = "runtime", "second", "time", "flos"


def script(kind, is_stock=False, faults=(), resume=None, **settings):
    bases = [] if is_stock else [importlib.import_module("groupcomm.transformers").Trainer]
    datasets, trl = map(importlib.import_module, ("datasets", "trl"))
    Trainer = type("Own", (*bases, getattr(trl, f"{NAMES[kind]}Trainer")), {})

    class Strike(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            jobs.strike(dict(faults), "end", state.global_step)

    def reward(completions, trainer_state, **_):
        jobs.strike(dict(faults), "reward", trainer_state.global_step)
        return [float(text.count("1")) for text in completions]

    sizes = {"max_steps": 6, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    options = {"optim": "sgd", "learning_rate": 0.3, "logging_steps": 2, "use_cpu": True}
    options |= {"bf16": False, "per_device_eval_batch_size": 2, "report_to": "none", **sizes}
    arguments = getattr(trl, f"{NAMES[kind]}Config")(**{"output_dir": "run"} | options | settings)
    data = datasets.Dataset.from_list(trl_jobs.rows(kind))
    parts = {"eval_dataset": data.select(range(12))} | (
        {"reward_funcs": reward} if kind == "grpo" else {}
    )
    trainer = Trainer(
        model="llama", args=arguments, train_dataset=data, callbacks=[Strike()], **parts
    )
    trainer.train(resume)
    tokens = trainer.state.num_input_tokens_seen
    trainer.evaluate()
    if kind == "grpo":
        assert trainer.state.log_history[-3]["num_tokens"] == tokens > 0
    history = [
        {name: value for name, value in row.items() if not any(word in name for word in TIMES)}
        for row in trainer.state.log_history
    ]
    history[-1].pop("eval_loss", None)  # which the stock class multiplies for some models
    return None if arguments.fsdp else as_arrays(trainer.model.state_dict()), history


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("dpo", {}),
        slow("sft", {}),
        slow("reward", {}),
        slow("dpo", {"sync_ref_model": True, "ref_model_sync_steps": 2}),
        slow("dpo", {"fsdp": True, "fsdp_config": {"cpu_ram_efficient_loading": True}}),
    ],
)
def test_those_that_gather_for_metrics_go_on_with_the_stock_metrics(cluster, kind, settings):
    trl_jobs.write_model(cluster.folder / "llama")
    plain = {name: value for name, value in settings.items() if "fsdp" not in name}
    stock = functools.partial(script, kind, is_stock=True, **plain)
    weights, history = jobs.apart(stock, 2, cluster.folder)
    faults = {"w0": jobs.killed("end", 1), "w1": [("end", 3, jobs.admit)]}
    own = functools.partial(script, kind, faults=faults, **settings)
    _, survivor = jobs.start(cluster, own, 2)
    for worker in survivor, jobs.add_newcomer(cluster, own, survivor, 0):
        found, rows = worker.result()
        assert_same_weights(found or weights, weights, 1e-5)
        assert rows == [pytest.approx(row, abs=1e-4, rel=1e-4) for row in history]


@pytest.mark.slow
@pytest.mark.parametrize(("iterations", "place"), [(1, ("reward", 3)), (2, ("end", 3))])
def test_grpo_waits_for_a_replacement_and_ends_with_the_undisturbed_weights(
    cluster, iterations, place
):
    trl_jobs.write_model(cluster.folder / "llama")
    sizes = {"num_generations": 4, "max_completion_length": 6, "num_iterations": iterations}
    calm = functools.partial(script, "grpo", **sizes)
    weights, history = jobs.apart(calm, 2, cluster.folder)
    assert any(row.get("grad_norm") for row in history)
    own = functools.partial(calm, faults={"w0": jobs.killed(*place)})
    victim, survivor = jobs.start(cluster, own, 2)
    victim.process.join()
    for worker in survivor, jobs.spawn(cluster, own, 0, 2, GROUPCOMM_REPLACEMENT=1):
        found, rows = worker.result()
        assert_same_weights(found, weights, 1e-6)
        assert rows == [pytest.approx(row, abs=1e-5, nan_ok=True) for row in history]
    jobs.end_the_job(cluster)
    resumable = functools.partial(functools.partial, calm, output_dir="spot", resume=True)
    jobs.preempt(cluster, resumable, "reward", 2, tasks=2)
    assert_same_weights(jobs.run(cluster, resumable(), tasks=2)[0][0], weights, 1e-6)


def test_a_metric_is_combined_by_the_terms_that_explain_it(cluster):
    def work():
        combine = importlib.import_module("groupcomm.transformers.trl")._combine
        terms = [[4.5, 0, 3], [2.0, 1, 1]]  # each rank's entropy, correct tokens and tokens
        return combine([1.5, 2.0], terms), combine([0, 1], terms)

    assert jobs.run(cluster, work, tasks=1) == [(6.5 / 4, 1 / 4)]
