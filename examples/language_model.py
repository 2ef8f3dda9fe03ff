"""Fine-tunes a pretrained language model on the docstrings of Python's library, with `Trainer`.

    groupcomm run -n 2 examples/language_model.py --output calm
    groupcomm run -n 2 --respawn examples/language_model.py --output churned --churn --compare calm

With --churn, each of the first workers is killed in turn, and replaced. The second run then says
how far its loss curve lies from the first run's. Needs `pip install groupcomm[transformers]`.
"""

import argparse
import ast
import os
import signal
import sysconfig
import time
from pathlib import Path

import transformers

from groupcomm.torch import group_of
from groupcomm.transformers import Trainer  # in place of transformers.Trainer

LENGTH = 32

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--output", default="language-model")
parser.add_argument("--churn", action="store_true")
parser.add_argument("--compare", help="the --output of an earlier run")
options = parser.parse_args()


class Churn(transformers.TrainerCallback):
    """Kills this first worker at its turn. The run is short, so it awaits the replacement."""

    def on_step_end(self, args, state, control, **_):
        step, turn = state.global_step, 2 * int(os.environ["RANK"]) + 1
        if step == turn and not os.environ.get("GROUPCOMM_REPLACEMENT"):
            os.kill(os.getpid(), signal.SIGKILL)
        if step % 2 == 0 and step <= 2 * args.world_size:
            while not group_of().topology_changes().joined:
                time.sleep(0.1)


def docstrings():
    sources = sorted(Path(sysconfig.get_path("stdlib"), "asyncio").glob("*.py"))
    nodes = (node for path in sources for node in ast.walk(ast.parse(path.read_bytes())))
    texts = (ast.get_docstring(n) for n in nodes if isinstance(n, ast.FunctionDef | ast.ClassDef))
    return "\n".join(" ".join(text.split()) for text in texts if text)


def losses(state):
    return [entry["loss"] for entry in state.log_history if "loss" in entry]


arguments = transformers.TrainingArguments(
    options.output,
    max_steps=options.steps,
    per_device_train_batch_size=2,
    logging_steps=1,
    save_strategy="no",
    disable_tqdm=True,
)
tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
tokens = tokenizer(docstrings(), verbose=False)["input_ids"]
rows = [tokens[start : start + LENGTH] for start in range(0, len(tokens) - LENGTH, LENGTH)]
rows = [{"input_ids": row, "labels": row} for row in rows]
trainer = Trainer(
    transformers.AutoModelForCausalLM.from_pretrained(options.model),
    arguments,
    train_dataset=rows[16:],
    eval_dataset=rows[:16],
    callbacks=[Churn()] * options.churn,
)
before = trainer.evaluate()["eval_loss"]
trainer.train()
after = trainer.evaluate()["eval_loss"]
trainer.save_model()
trainer.save_state()

if trainer.is_world_process_zero():
    who = "a replacement" if os.environ.get("GROUPCOMM_REPLACEMENT") else "a first worker"
    print(f"held-out loss: {before:.3f} before and {after:.3f} after, as told by {who}")
    if options.compare:
        other = transformers.TrainerState.load_from_json(f"{options.compare}/trainer_state.json")
        pairs = zip(losses(trainer.state), losses(other), strict=True)
        print(f"the loss curves differ by at most {max(abs(a - b) for a, b in pairs):.1e}")
