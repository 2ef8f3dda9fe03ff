"""Linear regression by gradient descent, over a configured tree broadcast and tree reduce.

groupcomm run -n 7 --job examples/tree_descent.toml examples/tree_descent.py

The root holds the weights and no data. Every other task holds data that it shows to nobody.
"""

import numpy as np

import groupcomm

TRUTH = np.array([2.0, -3.0, 0.5, 1.0])

with groupcomm.join() as group:
    weights_down, gradients_up = group.operator("weights"), group.operator("gradients")
    print(f"{weights_down.role}, parent {weights_down.parent}, children {weights_down.children}")

    if weights_down.role == "sender":
        weights = np.zeros(len(TRUTH))
        for _ in range(100):
            weights_down.send(weights)
            weights -= 0.2 * gradients_up.receive()
        weights_down.send(None)
        print(f"learned {weights.round(2).tolist()}; the truth is {TRUTH.tolist()}")
    else:
        draw = np.random.default_rng(group.rank)
        inputs = draw.normal(size=(100 * group.rank, len(TRUTH)))
        targets = inputs @ TRUTH + draw.normal(0, 0.01, len(inputs))
        while (weights := weights_down.receive()) is not None:
            gradient = inputs.T @ (inputs @ weights - targets) / len(inputs)
            gradients_up.send(gradient, weight=len(inputs))
