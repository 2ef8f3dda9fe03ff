"""`groupcomm run --patch` on scripts that know nothing of groupcomm."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest
import safetensors.torch
import torch

from tests import slow
from tests.cluster import COMMAND, PATIENCE, command
from tests.integration.trainers import trl_jobs
from tests.integration.trainers.jobs import list_steps

TRANSFORMERS = """
    import torch, transformers
    arguments = transformers.TrainingArguments("run", use_cpu=True, max_steps=2, save_strategy="no")

    class Net(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    class Own(transformers.Seq2SeqTrainer.__base__):
        pass

    trainer = Own(Net(1, 1), arguments, train_dataset=[{"x": torch.ones(1)}] * 64)
    print("steps", trainer.train().global_step, "of", Own.__base__.__module__, arguments.world_size)
    from groupcomm.transformers import Trainer
    assert issubclass(type("Mixed", (Trainer, Own), {}), Own)
"""
LIGHTNING_CLI = """
    import torch
    from PACKAGE import LightningModule
    from PACKAGE.cli import LightningCLI

    class Net(LightningModule):
        def __init__(self, width: int = 1):
            super().__init__()
            self.line = torch.nn.Linear(1, width)

        def training_step(self, x):
            return self.line(x).square().mean()

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.ones(64, 1), 4)

    trainer = LightningCLI(Net).trainer
    print("steps", trainer.global_step, "of", type(trainer).__module__, trainer.world_size)
"""
# Freeing the stock class's DDP after its Gloo group can hang.
STOCK = """
import os, runpy, torch, transformers
transformers.Trainer.end = lambda _: (torch.distributed.barrier(), os._exit(0))
runpy.run_module("MODULE", run_name="__main__")
"""
FIT = "fit", "--trainer.max_steps=2", "--model.width=2", "--optimizer=SGD"


def run_script(folder, text, *arguments, flags=("--patch",), tasks=2):
    (folder / "train.py").write_text(textwrap.dedent(text))
    return command("run", "-n", tasks, *flags, "train.py", *arguments, cwd=folder)


@pytest.mark.parametrize(
    ("text", "arguments", "package"),
    [
        (TRANSFORMERS, (), "transformers"),
        slow(LIGHTNING_CLI.replace("PACKAGE", "lightning.pytorch"), FIT, "lightning"),
        slow(LIGHTNING_CLI.replace("PACKAGE", "pytorch_lightning"), FIT, "pytorch_lightning"),
    ],
    ids=["transformers", "lightning", "pytorch_lightning"],
)
def test_the_class_is_replaced_and_that_is_said_once(tmp_path, text, arguments, package):
    done = run_script(tmp_path, text, *arguments, flags=("--patch", "--virtual-ranks", 4))
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(f"steps 2 of groupcomm.{package}.trainer 4") == 2
    assert done.stderr.count("--patch has put") == 1


def test_nothing_is_imported_early_or_patched_without_the_flag(tmp_path):
    text = """
        import gc, sys
        hooks = [each for each in sys.meta_path if "groupcomm.patching" in repr(each)]
        print("found", len(hooks), "torch" in sys.modules, gc.get_threshold()[0])
    """
    # The threshold comes from the tests' own sitecustomize, which the patch must not hide.
    assert "found 1 False 100000" in run_script(tmp_path, text, tasks=1).stdout
    assert "found 0 False 100000" in run_script(tmp_path, text, flags=(), tasks=1).stdout


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        slow("import torch.multiprocessing as mp; mp.spawn(print)", "--patch train.py"),
        slow("from torch.distributed import run; run.main(['--standalone', 'x.py'])", "torchrun"),
        (
            """
            import accelerate, torch
            model = torch.nn.Linear(1, 1)
            accelerate.Accelerator().prepare(model, torch.optim.SGD(model.parameters()))
            """,
            "--max-restarts",
        ),
    ],
    ids=["spawn", "torchrun", "accelerate"],
)
def test_a_launcher_or_a_loop_of_its_own_is_told_what_to_run(tmp_path, text, advice):
    done = run_script(tmp_path, text, tasks=1)
    assert done.returncode and "ConfigError" in done.stderr and advice in done.stderr


def write_job(folder, kind, **settings):
    trl_jobs.write_model(folder / "llama")
    trl_jobs.write_data(folder / "data", kind)
    files = {"model_name_or_path": "llama", "dataset_name": "data", "use_cpu": True, "bf16": False}
    sizes = {"max_steps": 120, "per_device_train_batch_size": 2, "logging_steps": 1}
    rest = {"optim": "sgd", "learning_rate": 0.1, "disable_tqdm": True, "report_to": "tensorboard"}
    (folder / "job.yaml").write_text(json.dumps(files | sizes | rest | settings))  # which is YAML
    return "-m", f"trl.scripts.{kind}", "--config", "job.yaml"


def lose_main_and_preempt(folder, *arguments):
    """Kill the main task at its fifth logged step, and preempt the job five steps later."""
    popen = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": folder}
    launcher, steps = psutil.Popen([*COMMAND, "run", *map(str, arguments)], **popen), 0
    try:
        for line in launcher.stdout:
            print(line, end="")
            steps += (is_step := "'loss'" in line)
            if is_step and steps == 5:
                (main,) = (t for t in launcher.children() if t.environ().get("RANK") == "0")
                main.kill()
            elif is_step and steps == 10:
                launcher.send_signal(signal.SIGTERM)
        assert launcher.wait(PATIENCE) == 143
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            launcher.terminate()


def read_weights(folder):
    (file,) = folder.glob("*.safetensors")
    return safetensors.torch.load_file(file)


@pytest.mark.slow
@pytest.mark.parametrize("is_exact", [False, True], ids=["as stock", "exact"])
@pytest.mark.parametrize(
    ("kind", "settings", "sharding"),
    [
        ("sft", {"use_peft": True, "lora_dropout": 0.0, "lora_r": 4}, ()),
        ("sft", {}, ("--fsdp",)),
        ("dpo", {}, ()),
    ],
    ids=["lora", "fsdp", "dpo"],
)
def test_a_yaml_job_loses_its_main_task_is_preempted_and_resumes_on_fewer(
    tmp_path, monkeypatch, kind, settings, sharding, is_exact
):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    job = write_job(tmp_path, kind, **settings)
    flags = "--patch", *["--exact"] * is_exact
    if is_exact:
        calm = [*COMMAND, "run", "-n", "3", *flags, *job, *sharding]
    else:
        calm = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
        (tmp_path / "stock.py").write_text(STOCK.replace("MODULE", job[1]))
        calm += ["--standalone", "--local-addr=127.0.0.1", "stock.py", *job[2:]]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*calm, "--output_dir", "calm"], cwd=tmp_path, env=loopback, check=True)
    same = *flags, *job, *sharding, "--output_dir", "run", "--resume_from_checkpoint", "true"
    lose_main_and_preempt(tmp_path, "-n", 3, *same)
    (saved,) = (tmp_path / "run").glob("checkpoint-*")
    assert saved.name != "checkpoint-120"
    done = command("run", "-n", 2, *same, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    found, expected = (read_weights(tmp_path / name) for name in ("run", "calm"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0 if is_exact else 1e-5)
    (board,) = (tmp_path / "run" / "runs").iterdir()
    assert list_steps(board, "train/loss") == list(range(1, 121))
