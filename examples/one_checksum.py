"""Trains a small language model twice, and prints the checksum of its weights each time.

    python examples/one_checksum.py

The first run is one process. The second shards the model over three, and each of those is killed in
turn and replaced. The text is Python's own reference manual. Needs `pip install groupcomm[torch]`.
"""

import os
import signal
import subprocess
import sys
import time
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from groupcomm.torch import Training, group_of

STEPS, LENGTH, WIDTH = 120, 48, 64
KILLS = {"w0": 20, "w1": 50, "w2": 80}  # the step in which each dies


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.letters, self.places = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True, norm_first=True)
        self.body = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, text):
        """Return the loss in predicting each byte from those before it."""
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, text.device)
        hidden = self.body(self.letters(text[:, :-1]) + self.places.weight, mask)
        return nn.functional.cross_entropy(self.head(hidden).mT, text[:, 1:])


def train(*, is_sharded):
    def build(mesh):
        model = LanguageModel()
        for part in (*model.body.layers, model) if is_sharded else ():
            fully_shard(part, mesh=mesh)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=5e-3)}

    manual = " ".join(" ".join(topics.values()).split()).encode()
    rows = torch.tensor(list(manual)).unfold(0, LENGTH + 1, LENGTH)
    training = Training(build, rows, global_batch=24, micro_batch=4, exact=True)
    job, is_doomed = group_of(), is_sharded and not os.environ["GROUPCOMM_REPLACEMENT"]
    for step in training.steps(STEPS):
        with step:
            for text in step.batches:
                step.backward(step.model(text))
                if is_doomed and step.number == KILLS[os.environ["GROUPCOMM_TASK"]]:
                    os.kill(os.getpid(), signal.SIGKILL)
            step.clip_grad_norm_(1.0)
            step.optimizer.step()
        # The run is so short that it could be over before a replacement has started.
        must_wait = is_sharded and step.committed and step.number - 20 in KILLS.values()
        while must_wait and job.size + len(job.topology_changes().joined) < len(KILLS):
            time.sleep(0.1)
    return f"loss {step.loss:.3f}, SHA-256 {training.digest()}", training.is_main


if __name__ == "__main__":
    if "GROUPCOMM_TASK" in os.environ:
        result, is_main = train(is_sharded=True)
        if is_main:
            print(f"three processes, all killed: {result}")
    else:
        print(f"one process: {train(is_sharded=False)[0]}", flush=True)
        launch = [sys.executable, "-m", "groupcomm", "run", "-n", "3", "--respawn", __file__]
        sys.exit(subprocess.run(launch, check=False).returncode)
