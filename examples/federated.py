"""Federated learning over eight sites, with FedAdam at the coordinator and FedProx at the sites.

    groupcomm run -n 9 examples/federated.py
    groupcomm run -n 9 --respawn examples/federated.py --kill-coordinator

One site is a straggler, and one dies in mid-run. The coordinator saves its state after each round,
so that its replacement resumes there while the sites wait.
"""

import argparse
import contextlib
import os
import pickle
import signal
import time
from collections import Counter
from pathlib import Path

import numpy as np
from digits import initial_weights
from site_data import IMAGES, LABELS, accuracy, share, train

from groupcomm import GroupShutdown, rounds

ROUNDS, LOCAL_STEPS, PROXIMITY = 120, 5, 0.01
SERVER_RATE, DECAYS, ADAPTIVITY = 0.02, (0.9, 0.99), 1e-3
STRAGGLER, DOOMED = 2, 4


def fed_adam(state, averaged):
    """Take the sites' mean change as a direction, and make a step of Adam along it."""
    for name, weights in state["weights"].items():
        change, first, second = averaged[name] - weights, *state["moments"][name]
        first += (1 - DECAYS[0]) * (change - first)
        second += (1 - DECAYS[1]) * (change**2 - second)
        weights += SERVER_RATE * first / (np.sqrt(second) + ADAPTIVITY)


def load(file):
    if file.exists():
        state = pickle.loads(file.read_bytes())
        print(f"resuming after round {state['round']}")
        return state
    weights = initial_weights()
    moments = {name: np.zeros((2, *each.shape)) for name, each in weights.items()}
    return {"round": 0, "weights": weights, "moments": moments, "absences": Counter()}


def save(state, file):
    draft = file.with_suffix(".draft")  # a kill in mid-write must leave the last state whole
    draft.write_bytes(pickle.dumps(state))
    draft.replace(file)


def coordinate(options):
    with rounds.coordinate() as coordinator:
        state = load(options.checkpoint)
        while state["round"] < ROUNDS:
            coordinator.wait_for(6)  # after a restart, the sites have yet to connect again
            result = coordinator.round(
                "train", state["weights"], min_responses=6, grace=0.02, timeout=60
            )
            fed_adam(state, result.value)
            state["round"] += 1
            state["absences"].update(result.missing.items())
            save(state, options.checkpoint)
            if state["round"] % 40 == 0:
                worst = min(each["accuracy"] for each in result.metrics.values())
                print(f"round {state['round']}: {worst:.1%} on the data of the worst site")
            if options.kill_coordinator and state["round"] == ROUNDS // 2:
                os.kill(os.getpid(), signal.SIGKILL)
    for (site, reason), count in state["absences"].items():
        print(f"{site} was missing {count} times: {reason}")
    central = train(initial_weights(), IMAGES, LABELS, ROUNDS * LOCAL_STEPS)
    print(f"federated: {accuracy(state['weights']):.1%}, central: {accuracy(central):.1%}")
    options.checkpoint.unlink()


def serve(site):
    images, labels = share(site)
    for count, request in enumerate(rounds.serve()):
        if site == STRAGGLER:
            time.sleep(0.5)
        if site == DOOMED and count == ROUNDS // 4:
            os.kill(os.getpid(), signal.SIGKILL)
        weights = train(request.value, images, labels, LOCAL_STEPS, PROXIMITY)
        metrics = {"accuracy": accuracy(request.value, images, labels)}
        request.reply(weights, weight=len(labels), metrics=metrics)


parser = argparse.ArgumentParser()
parser.add_argument("--checkpoint", type=Path, default=Path("federated.pickle"))
parser.add_argument("--kill-coordinator", action="store_true", help="once, halfway")
if rank := int(os.environ["RANK"]):
    with contextlib.suppress(GroupShutdown):  # a replacement may come after the last round
        serve(rank - 1)
else:
    coordinate(parser.parse_args())
