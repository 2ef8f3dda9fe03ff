"""What the page, the status, the metrics and the terminal show of a training run."""

import json
import os
import pty
import re
import signal
import subprocess
import time

import pyte
import pytest
import torch.distributed as dist
import yaml
from prometheus_client.parser import text_string_to_metric_families
from torch import nn

from groupcomm import Retired
from groupcomm.dashboard.metrics import exposition
from tests import ROOT, slow
from tests.cluster import COMMAND, PATIENCE, caught, command, die, hear, tell, until
from tests.integration.dashboard.test_dashboard import get
from tests.torch_tasks import world
from tests.training_jobs import hold, named, training


def make_step(step, inside=lambda: None):
    with step:
        inside()
        for x, y in step.batches:
            step.backward(nn.functional.mse_loss(step.model(x), y))
        step.optimizer.step()


def list_incidents(cluster):
    run = cluster.status()["training"]
    return [
        (each["kind"], *each["tasks"], each["step"], each["steps"]) for each in run["incidents"]
    ]


def test_the_page_leads_with_the_run_and_outlives_all_its_first_tasks(cluster, page, tmp_path):
    def work(task):
        options = {"snapshot_every": 4, "checkpoints": tmp_path / "saved", "checkpoint_every": 8}
        run = training("fsdp", **options)
        for step in run.steps(20):
            make_step(step, die if (task, step.number) in (("w0", 6), ("w1", 13)) else bool)
            if step.committed and (task, step.number) == ("w1", 9):
                hold()
            if step.committed and (task, step.number) == ("new", 17):
                run.save()
                tell(step.loss)
                hear()

    _, second = cluster.start(2, work, join=named)
    second.event()
    newcomer = cluster.spawn("new", work, join=named)
    second.say()
    loss = newcomer.event()
    until(
        lambda: page.text("step") == "Step 18 of 20" and "step 18" in page.text("checkpoint-step")
    )
    expected = [("death", "w0", 6, 3), ("arrival", "new", 10, 0), ("death", "w1", 13, 2)]
    assert list_incidents(cluster) == expected
    status = json.loads(get(f"http://{page.flags[1]}/status.json"))
    run = status["groups"]["default"]["training"]
    assert [*status["groups"]] == page.texts("#group option") == ["default"]
    assert (run["step"], run["steps"], run["loss"], run["faults"]) == (18, 20, loss, 2)
    assert [point[0] for point in run["curve"]] == [*range(1, 19)] and run["curve"][-1][1] == loss
    assert run["lost_seconds"] == pytest.approx(sum(each["seconds"] for each in run["incidents"]))
    whole = sum(point[2] for point in run["curve"])
    assert 0 < run["useful_share"] == pytest.approx(1 - run["lost_seconds"] / whole)
    assert run["snapshot"]["step"] == 18 and run["seconds_left"] > 0
    assert float(page.text("loss")) == pytest.approx(loss, rel=1e-3)
    assert re.search(r"step 6 · w0 died: .*closed. It cost .*s and 3 steps", page.text("incidents"))
    assert len(page.boxes("#loss-curve .fault")) == len(page.boxes("#time-curve .fault")) == 2
    assert "calls" not in page.text("figures") + page.text("list")
    assert page.boxes("#training")[0]["top"] < page.boxes("#figures")[0]["top"]
    page.look("training")

    shown = command("status", "--driver", cluster.address).stdout
    assert "training: step 18 of 20" in shown and "step 6, death of w0" in shown
    assert "torch." not in shown
    families = text_string_to_metric_families(exposition(status).decode())
    samples = {each.name: each.value for family in families for each in family.samples}
    assert [samples[f"groupcomm_training_{n}"] for n in ("step", "steps", "loss")] == [18, 20, loss]
    manual = (ROOT / "docs" / "monitoring.md").read_text()
    rules = yaml.safe_load(re.search(r"```yaml\n(.*?)```", manual, re.S)[1])["groups"][0]["rules"]
    assert {n for rule in rules for n in re.findall(r"groupcomm_\w+", rule["expr"])} <= {
        *samples,
        "groupcomm_outcome",
    }
    assert {*re.findall(r"groupcomm_training_\w+", manual)} == {
        n for n in samples if "_training_" in n
    }

    cluster.kill_daemon()
    cluster.start_daemon(*page.flags, "--state", cluster.folder / "state")
    until(lambda: cluster.status()["training"])
    assert list_incidents(cluster) == expected


@pytest.mark.parametrize("backend", ["groupcomm", slow("gloo")])
def test_a_task_that_sleeps_and_then_hangs_in_its_step_is_named(cluster, page, tmp_path, backend):
    def work(task):
        def dawdle():
            if (tmp_path / "hang").exists():
                hear()
            time.sleep(0.2)

        run = training("replicated", backend=backend, step_timeout=3)
        for step in run.steps(10**6):
            make_step(step, dawdle if task == "w1" else lambda: time.sleep(0.02))

    cluster.start(3, work, join=named)
    until(lambda: page.text("straggler") == "w1" and cluster.status()["training"]["step"] > 3)
    (tmp_path / "hang").touch()
    until(lambda: re.search(r"w0, w2 wait for w1 in step \d+", page.text("waits")))
    until(lambda: "in dawdle" in "".join(page.texts("#stacks pre")))
    page.look("hanging")
    until(lambda: "w1 hung" in page.text("incidents") and "so far" not in page.text("incidents"))
    assert re.search(r"in dawdle.*in hear", page.texts("#incidents pre")[0], re.S)
    (incident,) = cluster.status()["training"]["incidents"]
    assert incident["seconds"] >= 3 and incident["steps"] == 1


def test_a_preempted_runs_last_step_and_checkpoint_are_shown(cluster, tmp_path):
    def work(_):
        for step in training("replicated", checkpoints=tmp_path / "saved").steps(100):
            make_step(step)
            if step.number == 2:
                os.kill(os.getpid(), signal.SIGTERM)

    cluster.environment["GROUPCOMM_PREEMPTION_CODE"] = "0"
    for worker in cluster.start(2, work, join=named):
        assert isinstance(caught(worker.result), Retired)
    run, (saved,) = cluster.status()["training"], (tmp_path / "saved").glob("step-*")
    assert run["step"] == run["checkpoint"]["step"] == int(saved.stem[5:])
    assert run["seconds_left"] is None
    assert b'groupcomm_outcome{group="default",outcome="retired"} 1' in exposition(
        cluster.driver.status()
    )


def test_a_subgroups_waits_count_as_the_jobs(cluster):
    def task(_):
        group = dist.new_group([0, 1, 2])
        hear() if dist.get_rank() == 1 else dist.barrier(group)

    cluster.start(3, task, join=world)
    until(lambda: (cluster.status() or {}).get("straggler") == "w1")
    until(lambda: cluster.status()["tasks"]["w0"]["waiting_for"] == ["w1"])
    assert [*cluster.driver.status()["groups"]] == ["default"]


@pytest.mark.parametrize("progress", [True, False])
@pytest.mark.parametrize("on_terminal", [True, False])
def test_a_task_shows_a_bar_on_a_terminal_and_lines_in_a_file(cluster, on_terminal, progress):
    def work(_):
        reader, writer = pty.openpty() if on_terminal else os.pipe()
        os.dup2(writer, 2)
        for step in training("replicated", progress=progress).steps(5):
            make_step(step, lambda: os.write(2, b"n\n"))
            os.write(2, b"o")
        os.write(2, b"end\n")
        text = b""
        while b"end" not in text:
            text += os.read(reader, 1 << 16)
        return text.decode()

    cluster.environment |= {"TERM": "xterm", "GROUPCOMM_LAUNCHER_BAR": "0"}
    rows = render(cluster.run(1, work, join=named)[0])
    if not progress:
        assert rows == ["n", *["on"] * 4, "oend"]
    elif on_terminal:
        assert rows[:5] == ["n", *["on"] * 4] and rows[6:] == ["end"]
        assert re.fullmatch(r"o100% \[#{20}] step 5 of 5, loss [\d.]+", rows[5])
    else:
        assert rows[1].startswith("ogroupcomm: step 1 of 5, loss ")
        assert rows[-2].startswith("ogroupcomm: step 5 of 5, loss ")


def render(output):
    """The rows that a terminal is left with."""
    screen = pyte.Screen(300, 40)
    pyte.Stream(screen).feed(re.sub(r"(?<!\r)\n", "\r\n", output))
    return "\n".join(row.rstrip() for row in screen.display).strip().splitlines()


LAUNCHED = """
import os
from tests.integration.dashboard.test_training import die, make_step, training

task = os.environ["GROUPCOMM_TASK"]
for step in training("replicated").steps(6):
    make_step(step, die if (task, step.number) == ("w0", 2) else bool)
    if step.committed and step.number == 3:
        open("gate").read()
        for _ in range(20):
            print("own")
"""


@pytest.mark.parametrize("hangs_up", [False, slow(True)])
def test_the_launchers_bar_follows_the_main_task_and_a_summary_ends_it(tmp_path, hangs_up):
    (tmp_path / "train.py").write_text(LAUNCHED)
    os.mkfifo(tmp_path / "gate")
    reader, writer = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "PYTHONPATH": f"{ROOT}:{os.environ['PYTHONPATH']}"}
    arguments = [*COMMAND, "run", "-n", "2", "train.py"]
    options = {"cwd": tmp_path, "env": environment, "stdout": writer, "stderr": writer}
    with subprocess.Popen(arguments, **options) as launcher, open(reader, "rb", 0) as terminal:
        os.close(writer)
        try:
            text = b""
            while not re.search(rb" 66% \[#+ +] step 4 of 6, loss .*1 fault", text):
                text += terminal.read(1 << 16)
            if hangs_up:
                terminal.close()
            (tmp_path / "gate").write_text("")
            while not (hangs_up or re.search(rb"death of.*\n", text)):
                text += terminal.read(1 << 16)
            assert launcher.wait(PATIENCE) == 0
        finally:
            launcher.terminate()
    if hangs_up:
        return
    rows = render(text.decode())
    assert "[w1] own" in rows and not any(
        "% [" in row or "] groupcomm: step" in row for row in rows
    )
    assert re.match(
        r"groupcomm: the run ends at step 6 of 6, .*: 1 fault, .* 1 step lost", rows[-2]
    )
    assert re.match(r"groupcomm:   step 2, death of w0: .*closed \(.*s and 1 step\)", rows[-1])
