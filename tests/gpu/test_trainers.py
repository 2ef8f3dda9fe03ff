"""Both Trainers through a kill and a newcomer, beside their own undisturbed runs."""

import functools
import importlib

import lightning
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader

from tests.cluster import die
from tests.gpu import DEVICE, as_host, needs_gpu
from tests.integration.trainers import jobs
from tests.training_jobs import end_the_job

pytestmark = needs_gpu
STEPS = 6


def with_transformers(strike, precision, **more):
    Trainer = importlib.import_module("groupcomm.transformers").Trainer
    sizes = {"max_steps": STEPS, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    options = {"optim": "sgd", "learning_rate": 0.1, "save_steps": 4, precision: True, **more}
    arguments = transformers.TrainingArguments("run", use_cpu=DEVICE == "cpu", **sizes, **options)
    model = jobs.llama(attention_dropout=0.1)
    trainer = Trainer(model, arguments, train_dataset=jobs.texts(40), eval_dataset=jobs.texts(7))
    model.register_forward_hook(lambda *_: strike(trainer.state.global_step))
    trainer.train()
    loss = trainer.evaluate()["eval_loss"]
    trainer.save_model("final")
    dist.barrier()
    return jobs.as_arrays(safetensors.torch.load_file("final/model.safetensors")), loss


def with_sharding(strike, precision):
    return with_transformers(strike, precision, fsdp=True)


def with_lightning(strike, precision):
    class Module(lightning.LightningModule):
        def training_step(self, batch, _):
            strike(self.global_step)
            self.log("loss", loss := self.model(**batch).loss, sync_dist=True)
            return loss

        def validation_step(self, batch, _):
            self.log("held_out", self.model(**batch).loss, sync_dist=True, batch_size=1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module = Module()
    module.model = jobs.llama(attention_dropout=0.1)
    trainer = importlib.import_module("groupcomm.lightning").Trainer(
        max_steps=STEPS,
        precision={"bf16": "bf16-mixed", "fp16": "16-mixed"}[precision],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, DataLoader(jobs.texts(18), 2), DataLoader(jobs.texts(7)))
    return jobs.as_arrays(module.cpu().state_dict()), trainer.callback_metrics["held_out"].item()


@pytest.mark.parametrize(
    ("framework", "precision", "exact"),
    [
        (framework, precision, exact)
        for framework in (with_transformers, with_sharding, with_lightning)
        for precision, exact in [("bf16", 0), ("fp16", 0), ("bf16", 1)]
        if (framework, precision) != (with_sharding, "fp16")
    ],
)
def test_a_kill_and_a_newcomer_leave_no_trace(cluster, framework, precision, exact):
    def spawn(number, faults, **variables):
        script = functools.partial(framework, lambda n: faults.pop(n, lambda: None)(), precision)
        variables |= as_host(number) | {
            "GROUPCOMM_EXACT": exact,
            "LOCAL_WORLD_SIZE": 1,
            "MASTER_ADDR": "127.0.0.1",
        }
        return jobs.spawn(cluster, script, number, 2, **variables)

    (expected, loss), _ = (each.result() for each in [spawn(0, {}), spawn(1, {})])
    end_the_job(cluster)
    _, survivor = spawn(0, {1: die}), spawn(1, {2: jobs.admit})
    survivor.event()
    newcomer = spawn(2, {}, GROUPCOMM_REPLACEMENT=1)
    survivor.say()
    for weights, found in survivor.result(), newcomer.result():
        jobs.assert_same_weights(weights, expected, 0 if exact else 1e-3)
        assert found == pytest.approx(loss, rel=1e-3)
