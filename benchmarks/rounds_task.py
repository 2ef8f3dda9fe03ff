"""One task of the rounds benchmark. Each site sends the model back, and the mean is checked."""

import json
import os
import sys
import time
from itertools import pairwise
from pathlib import Path

import numpy as np

LAYERS = 10
RANK, SITES = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]) - 1


def model(nbytes):
    return [np.ones(nbytes // 4 // LAYERS, np.float32) for _ in range(LAYERS if nbytes else 0)]


def report(stamps, weights):
    status = Path("/proc/self/status").read_text()
    assert all(abs(layer.min() - 1) + abs(layer.max() - 1) < 1e-4 for layer in weights)
    peak = int(status.split("VmHWM:")[1].split()[0]) << 10
    print(json.dumps({"seconds": [b - a for a, b in pairwise(stamps)], "peak": peak}))


def with_groupcomm(nbytes, count):
    from groupcomm import rounds

    if RANK:
        for request in rounds.serve():
            request.reply(request.value, weight=RANK)
        return
    weights, stamps = model(nbytes), []
    with rounds.coordinate() as coordinator:
        for _ in range(count + 1):
            weights = coordinator.round("train", weights).value
            stamps.append(time.perf_counter())
    report(stamps, weights)


def with_flower(nbytes, count, address):
    import flwr

    class Site(flwr.client.NumPyClient):
        def fit(self, parameters, config):
            return parameters, RANK, {}

    if RANK:
        flwr.client.start_client(server_address=address, client=Site().to_client(), insecure=True)
        return
    stamps, latest = [], []

    class Timed(flwr.server.strategy.FedAvg):
        def initialize_parameters(self, client_manager):
            print("listening", flush=True)
            return flwr.common.ndarrays_to_parameters(model(nbytes))

        def aggregate_fit(self, server_round, results, failures):
            assert len(results) == SITES
            latest[:] = super().aggregate_fit(server_round, results, failures)
            stamps.append(time.perf_counter())
            return tuple(latest)

    strategy = Timed(fraction_evaluate=0, min_fit_clients=SITES, min_available_clients=SITES)
    config = flwr.server.ServerConfig(num_rounds=count + 1)
    flwr.server.start_server(server_address=address, config=config, strategy=strategy)
    report(stamps, flwr.common.parameters_to_ndarrays(latest[0]))


if __name__ == "__main__":
    library, nbytes, count, *address = sys.argv[1:]
    {"groupcomm": with_groupcomm, "flower": with_flower}[library](int(nbytes), int(count), *address)
