"""The handwritten digits, split unevenly over eight sites, and the training that a site does."""

import numpy as np
from digits import RATE, forward, gradient
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

SITES = 8
_images, _labels = load_digits(return_X_y=True)
IMAGES, TEST_IMAGES, LABELS, TEST_LABELS = train_test_split(
    _images / 16, _labels, test_size=0.25, random_state=0, stratify=_labels
)


def share(site):
    """Sites differ both in how many examples they have and in which digits."""
    draw = np.random.default_rng(0)
    odds = draw.dirichlet(np.linspace(0.5, 3, SITES), size=10)
    owners = np.array([draw.choice(SITES, p=odds[label]) for label in LABELS])
    return IMAGES[owners == site], LABELS[owners == site]


def train(start, images, labels, steps, proximity=0.0):
    """`proximity` is FedProx's weight on the squared distance from the start."""
    weights = start
    for _ in range(steps):
        slopes = gradient(weights, images, labels)
        weights = {
            name: each - RATE * (slopes[name] + proximity * (each - start[name]))
            for name, each in weights.items()
        }
    return weights


def accuracy(weights, images=TEST_IMAGES, labels=TEST_LABELS):
    return np.mean(forward(weights, images)[1].argmax(1) == labels)
