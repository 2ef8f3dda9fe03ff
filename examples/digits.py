"""Train a classifier on handwritten digits, with data-parallel gradient descent.

    groupcomm run -n 4 examples/digits.py
    groupcomm run -n 4 --respawn examples/digits.py --kill w2

With --kill, that task dies in mid-run and its replacement joins. Either way the weights equal a
one-process run's within rounding, and the script checks that they do.
"""

import argparse
import os
import signal
import sys

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import groupcomm

STEPS, KILL_STEP, REJOIN_STEP, RATE, HIDDEN = 600, 200, 400, 0.5, 64


def initial_weights():
    draw = np.random.default_rng(0)
    return {
        "hidden": draw.normal(0, 0.125, (64, HIDDEN)),
        "output": draw.normal(0, 0.125, (HIDDEN, 10)),
        "bias": np.zeros(10),
    }


def forward(weights, images):
    hidden = np.tanh(images @ weights["hidden"])
    return hidden, hidden @ weights["output"] + weights["bias"]


def gradient(weights, images, labels):
    """Of the mean cross-entropy."""
    hidden, scores = forward(weights, images)
    error = np.exp(scores - scores.max(1, keepdims=True))
    error /= error.sum(1, keepdims=True)
    error[np.arange(len(labels)), labels] -= 1
    error /= len(labels)
    return {
        "hidden": images.T @ (error @ weights["output"].T * (1 - hidden**2)),
        "output": hidden.T @ error,
        "bias": error.sum(0),
    }


def descend(weights, slope):
    return {name: weights[name] - RATE * slope[name] for name in weights}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kill", metavar="TASK", help=f"this task dies at step {KILL_STEP}")
    victim = parser.parse_args().kill
    images, labels = load_digits(return_X_y=True)
    images, test_images, labels, test_labels = train_test_split(
        images / 16, labels, test_size=0.25, random_state=0, stratify=labels
    )

    def accuracy(weights):
        return (forward(weights, test_images)[1].argmax(1) == test_labels).mean()

    state = {"step": 0, "weights": initial_weights()}
    doomed = not os.environ.get("GROUPCOMM_REPLACEMENT")
    with groupcomm.join() as group:

        def say(text):
            if group.rank == 0:
                print(f"step {state['step']:3}: {text}")

        members, wait_for = group.members, None
        say(f"{', '.join(members)} start, over {'/'.join({*group.stats().transports.values()})}")
        while (state := group.sync(state, wait_for=wait_for))["step"] < STEPS:
            if group.task == victim and doomed and state["step"] == KILL_STEP:
                os.kill(os.getpid(), signal.SIGKILL)
            if group.members != members:
                for task in sorted({*members} ^ {*group.members}):
                    news = "was lost" if task in members else "joined and has the weights"
                    say(f"{task} {news}; {group.size} tasks go on")
                members = group.members
            shard = slice(group.rank, None, group.size)
            slope = gradient(state["weights"], images[shard], labels[shard])
            slope = group.allreduce(slope, "mean", weight=len(labels[shard]))
            # A healed mean lacks the lost task's shard. That is a fine step for training, but to
            # match one process exactly, share the data out again and repeat it.
            if group.members != members:
                continue
            state = {"step": state["step"] + 1, "weights": descend(state["weights"], slope)}
            if state["step"] % 100 == 0:
                say(f"held-out accuracy {accuracy(state['weights']):.1%}")
            # This job is so short that it could end before a replacement has started.
            wait_for = [victim] if victim and state["step"] == REJOIN_STEP else None
        if group.rank != 0:
            return None

    alone = initial_weights()
    for _ in range(STEPS):
        alone = descend(alone, gradient(alone, images, labels))
    gap = max(np.abs(alone[name] - state["weights"][name]).max() for name in alone)
    print(f"final held-out accuracy: {accuracy(state['weights']):.1%}")
    print(f"largest difference from a one-process run's weights: {gap:.1e}")
    return None if gap < 1e-9 else "the weights differ from a one-process run's"


if __name__ == "__main__":
    sys.exit(main())
