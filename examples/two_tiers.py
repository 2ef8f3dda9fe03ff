"""Federated averaging through two hubs, of three and five sites, gives the weights of one tier.

groupcomm run -n 11 examples/two_tiers.py
"""

import os

import numpy as np
from digits import initial_weights
from site_data import SITES, accuracy, share, train

from groupcomm import rounds

ROUNDS, LOCAL_STEPS = 40, 5
REGIONS = {"east": range(3), "west": range(3, SITES)}


def one_tier():
    weights, shares = initial_weights(), [share(site) for site in range(SITES)]
    for _ in range(ROUNDS):
        trained = [train(weights, *data, LOCAL_STEPS) for data in shares]
        sizes = [len(labels) for _, labels in shares]
        weights = {name: np.average([t[name] for t in trained], 0, sizes) for name in weights}
    return weights


def top():
    weights = initial_weights()
    with rounds.coordinate(group="top", min_tasks=1 + len(REGIONS)) as coordinator:
        for _ in range(ROUNDS):
            weights = coordinator.round("train", weights).value
    gap = max(np.abs(weights[name] - flat).max() for name, flat in one_tier().items())
    print(f"accuracy: {accuracy(weights):.1%}; largest difference from one tier: {gap:.1e}")


def hub(region):
    lower = rounds.coordinate(group=region, min_tasks=1 + len(REGIONS[region]))
    rounds.hub(rounds.serve(group="top"), lower)


def serve(site):
    images, labels = share(site)
    for request in rounds.serve(group=next(name for name in REGIONS if site in REGIONS[name])):
        request.reply(train(request.value, images, labels, LOCAL_STEPS), weight=len(labels))


rank = int(os.environ["RANK"])
if rank < SITES:
    serve(rank)
elif rank < SITES + len(REGIONS):
    hub(list(REGIONS)[rank - SITES])
else:
    top()
