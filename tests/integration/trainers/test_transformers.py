"""Hugging Face's Trainer with a tiny Llama, beside the stock class on Gloo."""

import functools
import importlib
import json
import os
import re
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

from groupcomm import Retired
from groupcomm.torch.frameworks import saving
from groupcomm.torch.frameworks.job import the_job
from groupcomm.torch.rescue import rescuing_name
from tests import ROOT, exact_jobs, slow
from tests.cluster import caught, command, hear, tell, until
from tests.integration.trainers import jobs
from tests.integration.trainers.jobs import as_arrays, assert_same_weights, killed, strike
from tests.training_jobs import end_the_job

STEPS = 8  # two epochs, each with a short last step
OURS, STOCK = "groupcomm.transformers", "transformers"


class Events(transformers.TrainerCallback):
    def __init__(self, faults):
        self.faults, self.ends, self.logged, self.step = faults, [], [], 0

    def on_step_begin(self, args, state, control, **_):
        self.step = state.global_step

    def on_pre_optimizer_step(self, args, state, control, **_):
        strike(self.faults, "update", state.global_step)

    def on_step_end(self, args, state, control, **_):
        self.ends.append(state.global_step)
        self.step = state.global_step
        strike(self.faults, "end", state.global_step)

    def on_log(self, args, state, control, logs, **_):
        assert state.is_world_process_zero == args.should_save == (args.process_index == 0)
        if state.is_world_process_zero and "loss" in logs:
            with open("logged", "a") as file:
                print(state.global_step, file=file)


def metrics(prediction):
    numbers, hits = prediction.label_ids[:, 0], prediction.predictions == prediction.label_ids
    return {"in_order": numbers.tolist() == list(range(11)), "hits": int(hits.sum())}


def script(module=OURS, faults=(), change=None, resume=None, **settings):
    Trainer, events = importlib.import_module(module).Trainer, Events(dict(faults))
    defaults = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "optim": "sgd",
        "learning_rate": 0.5,
        "warmup_steps": 2,
        "num_train_epochs": 2,
        "eval_strategy": "steps",
        "eval_steps": 3,
        "per_device_eval_batch_size": 2,
        "save_steps": 3,
        "logging_steps": 1,
        "include_num_input_tokens_seen": "all",
    }
    arguments = transformers.TrainingArguments("run", use_cpu=True, **defaults | settings)
    with arguments.main_process_first():
        model = jobs.llama(tie_word_embeddings=True)
    parts = {"model": model, "train_dataset": jobs.texts(37), "callbacks": [events]}
    Trainer = (change and change(Trainer, parts)) or Trainer
    trainer = Trainer(
        args=arguments,
        eval_dataset=jobs.texts(11),
        compute_metrics=metrics,
        preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
        **parts,
    )

    def at(point, *_):
        strike(events.faults, point, events.step)

    model.lm_head.register_forward_hook(lambda head, *_: at("forward" if head.training else "eval"))
    save = trainer.model.save_pretrained
    trainer.model.save_pretrained = lambda path, **more: [at(Path(path).stem), save(path, **more)]
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model("final")
    trainer.accelerator.wait_for_everyone()
    (file,) = Path("final").glob("*.safetensors")
    history = trainer.state.log_history
    return {
        "weights": as_arrays(safetensors.torch.load_file(file)),
        "own": None if arguments.fsdp else as_arrays(trainer.model.state_dict()),
        "ends": events.ends,
        "losses": [entry["loss"] for entry in history if "loss" in entry],
        "evaluations": [
            (entry["eval_in_order"], entry["eval_hits"])
            for entry in history
            if "eval_loss" in entry
        ],
        "counts": (trainer.state.num_input_tokens_seen, trainer.state.total_flos),
        "is_main": trainer.is_world_process_zero(),
    }


def job(**settings):
    return functools.partial(script, **settings)


@functools.cache
def stock(**settings):
    return jobs.apart(job(module=STOCK, **settings))


def check(results, expected, tolerance=1e-6):
    assert [result["is_main"] for result in results].count(True) == 1
    for result in results:
        assert_same_weights(result["weights"], expected["weights"], tolerance)
        assert_same_weights(result["own"], results[0]["own"], 0)
        assert result["losses"] == pytest.approx(expected["losses"], abs=10 * tolerance)
        assert result["ends"] == expected["ends"][-len(result["ends"]) :]
        assert all(result[name] == expected[name] for name in ("evaluations", "counts"))


@pytest.mark.parametrize(
    "faults",
    [
        {},
        {"w0": killed("forward", 2)},
        {"w1": killed("end", 1), "w0": killed("forward", 5)},
        {"w0": killed("eval", 3), "w2": killed("eval", 6)},
        {"w0": killed("checkpoint-3", 3), "w1": killed("final", STEPS)},
    ],
    ids=["no fault", "rank 0", "two", "in evaluations", "in saves"],
)
def test_the_run_is_the_stock_classes(cluster, faults):
    results = jobs.run(cluster, job(faults=faults), without=[int(name[1]) for name in faults])
    check(results, stock())
    assert results[0]["ends"] == list(range(1, STEPS + 1))
    run = cluster.status()["training"]
    assert run["step"] == run["steps"] == len(run["curve"]) == STEPS and run["checkpoint"]
    assert [loss for _, loss, _ in run["curve"]] == pytest.approx(stock()["losses"], abs=1e-4)
    in_train = sorted(name for name, strikes in faults.items() if strikes[0][0] != "final")
    assert sorted(cluster.faults()) == [("death", name) for name in in_train]
    assert (cluster.folder / "logged").read_text().split() == list(map(str, results[0]["ends"]))
    for step in 3, 6, STEPS:
        state = (cluster.folder / f"run/checkpoint-{step}/trainer_state.json").read_text()
        assert json.loads(state)["global_step"] == step


def test_newcomers_take_over_from_all_the_first_tasks(cluster):
    """The job has 3, 4, 3, 4 and then 2 tasks, and the second newcomer has rank 0's name."""
    faults = {
        "w0": [("end", 1, jobs.admit), *killed("forward", 3)],
        "w1": [("end", 5, jobs.admit), *killed("forward", 6)],
        "w2": killed("forward", 6),
    }
    script, settings = job(faults=faults, eval_on_start=True), {"eval_on_start": True}
    first, second, _ = jobs.start(cluster, script)
    newcomers = (
        jobs.add_newcomer(cluster, script, first, 3),
        jobs.add_newcomer(cluster, script, second, 0),
    )
    results = [newcomer.result() for newcomer in newcomers]
    check(results, stock(**settings))
    assert results[0]["ends"][0] <= 3 and results[1]["ends"][0] <= 7


def test_a_newcomer_keeps_nobody_waiting_and_exits_if_it_is_too_late(cluster):
    def slowly(*_):
        tell("loading")
        hear()

    workers = jobs.start(cluster, job(faults={"w0": [("end", 1, lambda: [tell(), hear()])]}))
    workers[0].event()
    late = jobs.spawn(cluster, job(change=slowly), 3, GROUPCOMM_REPLACEMENT=1)
    assert late.event() == "loading"
    workers[0].say()
    check([worker.result() for worker in workers], stock())
    late.say()
    assert isinstance(error := caught(late.result), Retired) and error.code == 0


@pytest.mark.parametrize("module", [OURS, STOCK])
def test_preemption_ends_in_a_checkpoint_that_either_class_resumes(cluster, module):
    faults = {f"w{rank}": [("forward", 4, jobs.notice)] for rank in range(3)}
    for worker in jobs.start(cluster, job(faults=faults)):
        assert isinstance(caught(worker.result), Retired)
    assert sorted(os.listdir(cluster.folder / "run")) == ["checkpoint-3", "checkpoint-5"]
    resumed = jobs.apart(job(module=module, resume=True), folder=cluster.folder)
    assert_same_weights(resumed["weights"], stock()["weights"])
    assert resumed["ends"] == [6, 7, 8]


@pytest.mark.parametrize(("point", "step"), [("forward", 5), slow("end", 4), slow("eval", 6)])
def test_a_survivor_with_no_majority_saves_and_a_resume_finds_that(cluster, point, step):
    jobs.lose_the_majority(cluster, job, point, step, f"run/rescue-{step}", save_total_limit=1)
    # The kill may come before the survivor has removed the folder that it wrote the rescue in.
    left = [n for n in os.listdir(cluster.folder / "run") if not n.startswith(".rescuing-")]
    assert sorted(left) == ["checkpoint-3", f"rescue-{step}"]
    abandoned = cluster.folder / "run" / rescuing_name(step)
    (abandoned / f"checkpoint-{step}").mkdir(parents=True)
    os.utime(abandoned, (0, 0))
    half_written = cluster.folder / f"run/checkpoint-{step}"
    if point == "end":
        half_written.mkdir()
        (half_written / "trainer_state.json").write_text('{"epoch": ')
    resumed = jobs.apart(
        job(resume=str(half_written) if point == "end" else True), folder=cluster.folder
    )
    assert_same_weights(resumed["weights"], stock()["weights"])
    assert resumed["ends"] == list(range(step + 1, STEPS + 1))
    assert not abandoned.exists()


def with_a_cleaner_on_another_host(Trainer, _):
    class Own(Trainer):
        def _save_rng_state(self, output_dir):
            for unfinished in Path("run").glob(".rescuing-*"):
                shutil.rmtree(unfinished)
            super()._save_rng_state(output_dir)

    return Own


def test_a_rescue_whose_first_files_were_deleted_is_not_published(cluster):
    def interrupt():
        raise KeyboardInterrupt

    faults = {"w0": [("forward", 4, interrupt)]}
    script = job(faults=faults, change=with_a_cleaner_on_another_host)

    def run():
        with pytest.raises(KeyboardInterrupt):
            script()

    jobs.run(cluster, run, tasks=1)
    assert os.listdir(cluster.folder / "run") == ["checkpoint-3"]


def with_lora(_, parts):
    import peft

    parts["model"] = peft.get_peft_model(
        parts["model"], peft.LoraConfig(r=2, task_type="CAUSAL_LM")
    )


def with_seq2seq(Trainer, _):
    class Own(*dict.fromkeys([transformers.Seq2SeqTrainer, Trainer])):
        def __init__(self, args, **parts):
            vars(args).update(generation_config=None, predict_with_generate=False)
            vars(args).update(generation_max_length=None, generation_num_beams=None)
            super().__init__(args=args, **parts)
            self.sums, self.rare = None, 0

        def training_step(self, model, inputs, count):
            self.calls = getattr(self, "calls", 0) + 1  # which is each rank's own
            self.sums = {"tokens": torch.tensor(0)} if self.sums is None else self.sums
            self.rare += int(inputs["input_ids"][0, 0] == 5)
            self.sums["tokens"] += inputs["input_ids"].sum()
            labels = inputs["input_ids"].roll(self.calls + self.rare + int(self.sums["tokens"]), 1)
            return super().training_step(model, inputs | {"labels": labels}, count)

    return Own


def with_stream(_, parts):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(jobs.texts(36))

    parts["train_dataset"] = Stream()


def with_early_stopping(_, parts):
    parts["callbacks"] += [transformers.EarlyStoppingCallback(2, 100)]


VARIANTS = {
    "lora": {"change": with_lora, "gradient_checkpointing": True, "max_grad_norm": 0.01},
    "bf16": {
        "bf16": True,
        "average_tokens_across_devices": False,
        "dataloader_num_workers": 1,
        "dataloader_multiprocessing_context": "fork",
    },
    "mixin": {
        "change": with_seq2seq,
        "train_sampling_strategy": "group_by_length",
        "eval_strategy": "no",
    },
    "stream": {"change": with_stream, "max_steps": STEPS},
    "early stopping": {
        "change": with_early_stopping,
        "eval_steps": 2,
        "save_steps": 2,
        "load_best_model_at_end": True,
        "save_total_limit": 1,
        "optim": "adamw_torch",
        "learning_rate": 0.01,
        "adam_epsilon": 1e-4,
    },
}


@pytest.mark.parametrize("name", VARIANTS)
def test_other_scripts_survive_with_a_replacement(cluster, name):
    faults = {"w0": killed("forward", 1), "w1": [("end", 4, jobs.admit)]}
    script = job(faults=faults, **VARIANTS[name])
    _, *workers = jobs.start(cluster, script)
    workers.append(jobs.add_newcomer(cluster, script, workers[0], 0))
    results, expected = [worker.result() for worker in workers], stock(**VARIANTS[name])
    if name == "bf16":  # which rounds a sum's last digit up to a weight's third
        for result in results:
            result["evaluations"] = expected["evaluations"]
    check(results, expected, 5e-3 if name == "bf16" else 1e-5)


def test_random_draws_do_not_depend_on_the_tasks(cluster):
    def with_dropout(_, parts):
        parts["model"].model.norm.register_forward_hook(
            lambda norm, _, output: torch.dropout(output, 0.3, norm.training)
        )

    expected = jobs.apart(job(change=with_dropout))
    check(
        jobs.run(cluster, job(change=with_dropout, faults={"w1": killed("forward", 2)}), [1]),
        expected,
    )


def test_a_streams_short_last_step_may_gather_metrics_and_predictions_may_be_flat(cluster):
    def work():
        from groupcomm.transformers import Trainer

        class Own(Trainer):
            def training_step(self, model, inputs, count):
                self.accelerator.gather_for_metrics(inputs["input_ids"].sum())
                return super().training_step(model, inputs, count)

        parts = {"model": jobs.llama(), "eval_dataset": jobs.texts(16)}
        with_stream(None, parts)  # five batches, for three tasks
        trainer = Own(
            args=transformers.TrainingArguments(use_cpu=True, max_steps=2, save_strategy="no"),
            preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1).flatten(),
            compute_metrics=lambda prediction: {"count": len(prediction.predictions)},
            **parts,
        )
        return trainer.train().global_step, trainer.evaluate()["eval_count"]

    assert jobs.run(cluster, work) == [(2, 16 * 8)] * 3


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_pretrained_model_follows_its_loss_curve_while_all_first_workers_are_replaced(tmp_path):
    example = "run", "-n", 2, "--respawn", ROOT / "examples" / "language_model.py", "--steps", 6
    for flags in ["--output", "calm"], ["--churn", "--compare", "calm"]:
        done = command(*example, *flags, cwd=tmp_path, timeout=290)
        assert done.returncode == 0, done.stderr
    before, after = re.search(
        r"(\S+) before and (\S+) after, as told by a repl", done.stdout
    ).groups()
    assert float(after) < float(before) and "lost w0" in done.stderr and "lost w1" in done.stderr
    assert float(done.stdout.split()[-1]) < 1e-4


def test_a_notice_ends_an_evaluation_and_saves(cluster):
    def notice():
        saving._EVALUATION_SECONDS = 0
        jobs.notice()
        until(lambda: the_job().world.handle.are_all_retiring)

    faults = {f"w{rank}": [("eval", 3, notice)] for rank in range(jobs.TASKS)}
    for worker in jobs.start(cluster, job(faults=faults, save_steps=100)):
        with pytest.raises(Retired):
            worker.result()
    assert (cluster.folder / "run" / "checkpoint-3").exists()
    end_the_job(cluster)
    for result in jobs.run(cluster, job(resume=True)):
        assert_same_weights(result["weights"], stock()["weights"])


def test_weights_that_are_saved_under_other_names_are_loaded(cluster):
    def train(steps, resume=None, **settings):
        Trainer = importlib.import_module(OURS).Trainer
        sizes = {"max_steps": steps, "save_steps": 1, "lr_scheduler_type": "constant"}
        arguments = transformers.TrainingArguments("run", use_cpu=True, **sizes, **settings)
        torch.manual_seed(0)
        model, rows = exact_jobs.make_model("mixtral", "float32"), jobs.texts(16)
        Trainer(model, arguments, train_dataset=rows, eval_dataset=rows).train(resume)
        return as_arrays(model.state_dict())

    def work():
        worst = {"load_best_model_at_end": True, "greater_is_better": True, "eval_steps": 1}
        return (
            train(2),
            train(2, "run/checkpoint-1"),
            train(1),
            train(2, eval_strategy="steps", **worst),
        )

    ((whole, resumed, first, best),) = jobs.run(cluster, work, tasks=1)
    assert_same_weights(resumed, whole, 0)
    assert_same_weights(best, first, 0)


@pytest.mark.parametrize("point", ["end", "eval"])
@pytest.mark.slow
def test_a_preemption_keeps_the_patience_and_every_logged_point(cluster, point):
    def notice():
        saving._EVALUATION_SECONDS = 0
        jobs.notice()
        until(lambda: the_job().world.handle.are_all_retiring)

    settings = VARIANTS["early stopping"] | {"logging_steps": 3, "report_to": "tensorboard"}
    step = 4 if point == "eval" else 5
    faults = {f"w{rank}": [(point, step, notice)] for rank in range(jobs.TASKS)}
    for worker in jobs.start(cluster, job(faults=faults, **settings)):
        assert isinstance(caught(worker.result), Retired)
    end_the_job(cluster)
    check(jobs.run(cluster, job(resume=True, **settings), tasks=1), stock(**settings), 1e-5)
    (board,) = (cluster.folder / "run/runs").iterdir()
    assert [jobs.list_steps(board, f"{kind}/loss") for kind in ("train", "eval")] == [
        [3, 6],
        [2, 4, 6],
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "more", [{"max_steps": 6}, {"eval_strategy": "epoch", "save_strategy": "epoch"}]
)
@pytest.mark.parametrize("fsdp", [False, True])
def test_a_preemption_in_the_last_evaluation_and_a_further_run_add_no_step(cluster, more, fsdp):
    def notice():
        saving._EVALUATION_SECONDS = 0
        jobs.notice()
        until(lambda: the_job().world.handle.are_all_retiring)

    settings = more | {"optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 1e-4}
    settings |= {"lr_scheduler_type": "constant"}
    faults = {f"w{n}": [("eval", more.get("max_steps", STEPS), notice)] for n in range(jobs.TASKS)}
    errors = [
        caught(each.result)
        for each in jobs.start(
            cluster, job(faults=faults, fsdp=fsdp, per_device_eval_batch_size=1, **settings)
        )
    ]
    assert all(isinstance(error, Retired) for error in errors)
    for _ in range(2):
        end_the_job(cluster)
        (result,) = jobs.run(cluster, job(resume=True, fsdp=fsdp, **settings), tasks=1)
        assert_same_weights(result["weights"], stock(**settings)["weights"], 1e-5)
        assert (result["ends"], result["evaluations"]) == ([], stock(**settings)["evaluations"])
