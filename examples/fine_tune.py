"""Fine-tunes a pretrained model to tell which of Python's packages a line of documentation is from.

    groupcomm run -n 3 --respawn examples/fine_tune.py --churn

With --churn, each of the first workers is killed in turn, and replaced. Needs `transformers`.
"""

import argparse
import ast
import hashlib
import os
import random
import signal
import sysconfig
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader

from groupcomm.torch import Elastic, ElasticSampler

PACKAGES = ["asyncio", "email", "logging", "tkinter"]
HELD_OUT = 200

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--examples", type=int, default=1001)
parser.add_argument("--churn", action="store_true")
parser.add_argument("--checkpoints")
arguments = parser.parse_args()


def docstrings(package):
    sources = sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py"))
    nodes = (node for path in sources for node in ast.walk(ast.parse(path.read_bytes())))
    texts = (ast.get_docstring(n) for n in nodes if isinstance(n, ast.FunctionDef | ast.ClassDef))
    return dict.fromkeys(" ".join(text.split()) for text in texts if text)


texts = [(text, label) for label, name in enumerate(PACKAGES) for text in docstrings(name)]
random.Random(0).shuffle(texts)
held_out, training = texts[:HELD_OUT], texts[HELD_OUT:][: arguments.examples]

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.manual_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
model = transformers.AutoModelForSequenceClassification.from_pretrained(
    arguments.model, num_labels=len(PACKAGES)
).train()


def encode(examples):
    lines, labels = zip(*examples, strict=True)
    tokens = tokenizer(list(lines), padding=True, truncation=True, max_length=24)
    return {name: torch.tensor(ids) for name, ids in {**tokens, "labels": labels}.items()}


def report():
    with torch.no_grad():
        loss = model.eval()(**encode(held_out)).loss
    model.train()
    print(f"step {elastic.step}: held-out loss {loss:.3f}")


optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.3, total_iters=5)
sampler = ElasticSampler(training, batch_size=8)
loader = DataLoader(training, batch_sampler=sampler, collate_fn=encode)
audit = {"counted": []}

dist.init_process_group("groupcomm")  # after the slow set-up, as the members wait from here on
tasks = int(os.environ.get("WORLD_SIZE", 1))
elastic = Elastic(
    model,
    optimizer=optimizer,
    scheduler=scheduler,
    sampler=sampler,
    audit=audit,
    min_tasks=tasks,
    checkpoints=arguments.checkpoints,
    checkpoint_every=10,
)
group, original = elastic.group, elastic.step == 0
last_step = 3 + 5 * group.rank if arguments.churn and original else None
if not original:
    print(f"took up the work at step {elastic.step}")
elif group.rank == 0:
    report()

for batch in elastic.batches(loader):
    if elastic.step == last_step:
        os.kill(os.getpid(), signal.SIGKILL)
    optimizer.zero_grad()
    elastic(**batch).loss.backward()
    optimizer.step()
    scheduler.step()
    audit["counted"] += [index for part in group.allgather(sampler.indices) for index in part]

digest = hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters()))
digests, originals = group.allgather(digest.hexdigest()), group.allreduce(int(original))
if group.rank == 0:
    report()
    once = sum(count == 1 for count in Counter(audit["counted"]).values())
    print(f"first workers left: {originals}; examples counted once: {once} of {len(training)}")
    print("replicas are bit-identical" if len(set(digests)) == 1 else "replicas DIFFER")
