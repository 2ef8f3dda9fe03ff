"""Cyclic training: the model visits eight sites in turn, in a new order each round.

groupcomm run -n 9 examples/cyclic.py
"""

import os
import random

from digits import initial_weights
from site_data import accuracy, share, train

from groupcomm import rounds

if rank := int(os.environ["RANK"]):
    images, labels = share(rank - 1)
    for request in rounds.serve():
        request.reply(train(request.value, images, labels, steps=2))
else:
    weights, draw = initial_weights(), random.Random(0)
    with rounds.coordinate() as coordinator:
        for _ in range(60):
            order = draw.sample(coordinator.sites, len(coordinator.sites))
            result = coordinator.round("train", weights, "relay", targets=order, hop_timeout=30)
            weights = result.value
    print(f"accuracy: {accuracy(weights):.1%} after visiting {', '.join(result.contributors)}")
