"""Federated averaging over eight sites. One is a straggler, and one dies in mid-run.

groupcomm run -n 9 examples/federated.py
"""

import os
import signal
import time
from collections import Counter

from digits import initial_weights
from site_data import IMAGES, LABELS, accuracy, share, train

from groupcomm import rounds

ROUNDS, LOCAL_STEPS = 120, 5
STRAGGLER, DOOMED = 2, 4


def coordinate():
    weights, absences = initial_weights(), Counter()
    with rounds.coordinate() as coordinator:
        for _ in range(ROUNDS):
            result = coordinator.round("train", weights, min_responses=6, grace=0.02, timeout=60)
            weights = result.value
            for site, reason in result.missing.items():
                absences[site, reason] += 1
    for (site, reason), count in absences.items():
        print(f"{site} was missing {count} times: {reason}")
    central = train(initial_weights(), IMAGES, LABELS, ROUNDS * LOCAL_STEPS)
    print(f"federated: {accuracy(weights):.1%}, central: {accuracy(central):.1%}")


def serve(site):
    images, labels = share(site)
    for count, request in enumerate(rounds.serve()):
        if site == STRAGGLER:
            time.sleep(0.5)
        if site == DOOMED and count == ROUNDS // 4:
            os.kill(os.getpid(), signal.SIGKILL)
        request.reply(train(request.value, images, labels, LOCAL_STEPS), weight=len(labels))


if rank := int(os.environ["RANK"]):
    serve(rank - 1)
else:
    coordinate()
