"""FSDP2 under Hugging Face's Trainer, beside the stock class under DDP."""

import functools
import importlib
import os
import time

import pytest
import transformers
from torch.distributed.tensor import DTensor

from groupcomm import BadBatch, ConfigError
from groupcomm.torch.state.tensors import tensors_in
from tests import slow
from tests.cluster import caught
from tests.integration.trainers import jobs
from tests.integration.trainers.jobs import as_arrays, assert_same_weights, killed
from tests.integration.trainers.test_transformers import (
    OURS,
    STEPS,
    STOCK,
    VARIANTS,
    job,
    stock,
    with_lora,
)
from tests.training_jobs import end_the_job

sharded = functools.partial(job, fsdp=True)
ADAM = {"optim": "adamw_torch_fused", "learning_rate": 0.01, "adam_epsilon": 1e-4}


def check(results, expected, tolerance=1e-5):
    assert [result["is_main"] for result in results].count(True) == 1
    for result in results:
        assert_same_weights(result["weights"], expected["weights"], tolerance)
        assert result["losses"] == pytest.approx(expected["losses"], abs=10 * tolerance)
        assert result["ends"] == expected["ends"][-len(result["ends"]) :]
        assert result["counts"] == expected["counts"]
        assert tolerance > 1e-4 or result["evaluations"] == expected["evaluations"]


@pytest.mark.parametrize(
    "faults",
    [
        {"w0": killed("forward", 2), "w2": killed("eval", 6)},
        slow({}),
        slow({"w1": killed("end", 1), "w0": killed("update", 5)}),
        slow({"w0": killed("checkpoint-3", 3), "w1": killed("final", STEPS)}),
    ],
)
def test_the_run_is_the_stock_classes(cluster, faults):
    without = [int(name[1]) for name in faults]
    results = jobs.run(cluster, sharded(faults=faults, **ADAM), without)
    check(results, stock(**ADAM))
    assert results[0]["ends"] == list(range(1, STEPS + 1))
    assert (cluster.folder / "logged").read_text().split() == list(map(str, results[0]["ends"]))


def test_a_value_that_a_hook_sets_at_the_start_of_a_step_outlives_a_loss_in_it(cluster):
    class SetsOne(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if state.global_step == 1 and args.process_index == 0:
                model.lm_head.weight.to_local().data[0, 1] = 5

    def change(_, parts):
        parts["callbacks"].append(SetsOne())

    settings = {"max_steps": 2, "learning_rate": 1e-3, "eval_strategy": "no"}
    script = sharded(faults={"w1": killed("forward", 1)}, change=change, **settings)
    (result,) = jobs.run(cluster, script, [1], tasks=2)
    assert max(each.max() for each in result["weights"].values()) == pytest.approx(5, abs=0.01)


@pytest.mark.parametrize("fsdp", [True, slow(False)])
def test_tensorboard_has_one_curve_though_the_tasks_clocks_differ(cluster, fsdp):
    def change(*_):  # the folder's name has the time and the host
        os.environ["TZ"] = f"UTC+{os.environ['RANK']}"
        time.tzset()

    settings = {"max_steps": 3, "eval_strategy": "no", "report_to": "tensorboard", "fsdp": fsdp}
    jobs.run(cluster, job(faults={"w0": killed("forward", 2)}, change=change, **settings), [0], 2)
    (board,) = (cluster.folder / "run/runs").iterdir()
    assert jobs.list_steps(board, "train/loss") == [1, 2, 3]


OTHERS = {
    "lora": {"change": with_lora, "max_grad_norm": 0.01},
    "bf16": {"bf16": True},
    "best adapter": {
        "change": with_lora,
        "load_best_model_at_end": True,
        "greater_is_better": True,
    },
    "stream": VARIANTS["stream"],
    "early stopping": VARIANTS["early stopping"],
}


@pytest.mark.parametrize("name", ["lora", *map(slow, [*OTHERS][1:])])
def test_it_goes_to_one_task_fewer_and_back(cluster, name):
    faults = {"w0": killed("forward", 1), "w1": [("end", 4, jobs.admit)]}
    config = {
        "activation_checkpointing": True,
        "transformer_layer_cls_to_wrap": "LlamaDecoderLayer",
    }
    script = sharded(faults=faults, fsdp_config=config, **OTHERS[name])
    _, *workers = jobs.start(cluster, script)
    workers.append(jobs.add_newcomer(cluster, script, workers[0], 0))
    results = [worker.result() for worker in workers]
    check(results, stock(**OTHERS[name]), 5e-3 if name == "bf16" else 1e-5)


@pytest.mark.parametrize(
    ("first", "then", "tasks"),
    [
        ({"fsdp": True}, {"fsdp": True}, 2),
        slow({"fsdp": True}, {"module": STOCK}, 3),
        slow({}, {"fsdp": True}, 4),
    ],
)
def test_a_checkpoint_resumes_at_another_size_and_in_either_class(cluster, first, then, tasks):
    jobs.preempt(cluster, job, "forward", 4, **first, **ADAM)
    resumed = jobs.apart(job(resume=True, **then, **ADAM), tasks, cluster.folder)
    assert_same_weights(resumed["weights"], stock(**ADAM)["weights"], 1e-5)
    assert resumed["ends"] == [6, 7, 8]


@pytest.mark.slow
def test_an_exact_run_keeps_its_bits_through_a_kill_and_a_resume_on_other_tasks(cluster):
    exact = {"GROUPCOMM_EXACT": "1"}
    right = jobs.apart(sharded(**ADAM), **exact)["weights"]
    faults = {f"w{rank}": [("forward", 4, jobs.notice)] for rank in (1, 2)}
    script = sharded(faults=faults | {"w0": killed("forward", 2)}, **ADAM)
    for worker in jobs.start(cluster, script, **exact)[1:]:
        caught(worker.result)
    end_the_job(cluster)
    resumed = jobs.run(cluster, sharded(resume=True, **ADAM), tasks=4, **exact)[0]
    assert_same_weights(resumed["weights"], right, 0)
    assert resumed["ends"] == [6, 7, 8]


def test_only_one_task_loads_the_weights_and_none_has_the_whole_optimizer(cluster):
    jobs.llama().save_pretrained(cluster.folder / "llama")

    def work(**settings):
        Trainer = importlib.import_module(OURS).Trainer
        arguments = transformers.TrainingArguments(use_cpu=True, max_steps=2, **ADAM, **settings)
        transformers.set_seed(0)
        model = transformers.AutoModelForCausalLM.from_pretrained("llama")
        model.resize_token_embeddings(42)
        has_weights, rows = not model.lm_head.weight.is_meta, jobs.texts(32)
        refusal = None if has_weights else caught(model, rows[0]["input_ids"][None])
        trainer = Trainer(model, arguments, train_dataset=rows)
        trainer.train()
        loss = trainer.evaluate(rows[:5])["eval_loss"]
        trainer.save_model("final")
        moments = [
            each for each in tensors_in(trainer.optimizer.state_dict()).values() if each.ndim
        ]
        sizes = [
            (m.to_local() if isinstance(m, DTensor) else m).numel() / m.numel() for m in moments
        ]
        saved = type(jobs.llama()).from_pretrained("final")
        assert saved.config.architectures == ["LlamaForCausalLM"]
        return has_weights, refusal, max(sizes), loss, as_arrays(saved.state_dict())

    *_, loss, weights = jobs.apart(work, 2, cluster.folder)
    config = {"fsdp": True, "fsdp_config": {"cpu_ram_efficient_loading": True}}
    first, second = jobs.run(cluster, functools.partial(work, **config), tasks=2)
    assert first[:3] == (True, None, 0.5) and (second[0], second[2]) == (False, 0.5)
    assert isinstance(second[1], ConfigError) and second[3] == pytest.approx(loss)
    assert_same_weights(second[4], weights, 1e-5)


@pytest.mark.slow
def test_a_bad_row_saves_and_stops(cluster):
    def poison(_, parts):
        def look(embedding, inputs):
            assert not (embedding.training and (inputs[0][:, 0] == 20).any()), "bad row"

        parts["model"].model.embed_tokens.register_forward_pre_hook(look)

    script = sharded(change=poison, train_sampling_strategy="sequential")
    errors = [caught(worker.result) for worker in jobs.start(cluster, script)]
    assert all(isinstance(error, BadBatch | AssertionError) for error in errors)
    assert (cluster.folder / "run/checkpoint-1/optimizer.pt").exists()


def test_what_cannot_be_sharded_is_refused(cluster):
    def refusals():
        return [
            caught(job(**settings))
            for settings in (
                {"fsdp": True, "fsdp_config": {"cpu_offload": True}},
                {"fsdp": True, "optim": "adafactor"},
                {"fsdp": True, "fsdp_config": {"transformer_layer_cls_to_wrap": "Block"}},
            )
        ]

    (errors,) = jobs.run(cluster, refusals, tasks=1)
    for error, cause in zip(errors, ("cpu_offload", "Adafactor", "Block"), strict=True):
        assert isinstance(error, ConfigError) and cause in str(error)
