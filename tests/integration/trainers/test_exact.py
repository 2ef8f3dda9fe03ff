"""Under `--exact`, both Trainers end with the bits of their undisturbed run."""

import pytest
import torch

from groupcomm import Retired
from tests.cluster import caught
from tests.integration.trainers import jobs, test_lightning, test_transformers
from tests.integration.trainers.jobs import assert_same_weights, killed
from tests.training_jobs import end_the_job

EXACT = {"GROUPCOMM_EXACT": "1"}


class Drift(torch.nn.Module):
    """A buffer that the batches write, and that the later ones read."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, hidden):
        if self.training:
            self.mean.lerp_(hidden.detach().mean(), 0.5)
        return torch.nn.functional.dropout(hidden - self.mean.clone(), 0.1, self.training)


def add_drift(llama):
    llama.model.norm = torch.nn.Sequential(llama.model.norm, Drift())


class WithDrift(test_lightning.Module):
    def __init__(self, faults):
        super().__init__(faults)
        add_drift(self.model)

    def on_train_batch_end(self, *arguments):
        self.trainer.strategy.barrier()
        super().on_train_batch_end(*arguments)


def with_transformers(has_buffer, resumes=False, **more):
    change = (lambda _, parts: add_drift(parts["model"])) if has_buffer else None
    settings = {"optim": "adamw_torch_fused", "learning_rate": 0.01, "bf16": has_buffer}
    return test_transformers.job(change=change, resume=resumes or None, **settings, **more)


def with_lightning(has_buffer, resumes=False, **more):
    kind = WithDrift if has_buffer else test_lightning.Module
    return test_lightning.job(kind=kind, to="saved", resume="last" if resumes else None, **more)


@pytest.mark.slow
@pytest.mark.parametrize("has_buffer", [False, True])
@pytest.mark.parametrize("job", [with_transformers, with_lightning])
def test_newcomers_kills_and_a_preemption_change_no_bit(cluster, tmp_path_factory, job, has_buffer):
    cluster.environment, folder = EXACT, cluster.folder
    cluster.folder = tmp_path_factory.mktemp("calm")
    right = jobs.run(cluster, job(has_buffer))[0]["own"]
    end_the_job(cluster)
    cluster.environment, cluster.folder = EXACT, folder
    faults = {"w0": [("end", 1, jobs.admit), *killed("forward", 3)], "w1": killed("forward", 4)}
    faults["w2"] = [("forward", 5, jobs.notice)]
    first, _, last = jobs.start(cluster, job(has_buffer, faults=faults))
    first.event()
    faults = {"w3": [("forward", 5, jobs.notice)]}
    newcomer = jobs.spawn(cluster, job(has_buffer, faults=faults), 3)
    first.say()
    assert all(isinstance(caught(each.result), Retired) for each in (last, newcomer))
    end_the_job(cluster)
    cluster.environment = EXACT
    for result in jobs.run(cluster, job(has_buffer, resumes=True)):
        assert_same_weights(result["own"], right, 0)
        assert result["ends"][-1] == 8 and len(result["ends"]) < 4
