"""What an open page costs the smallest call."""

import contextlib
import http.client
import itertools
import statistics
import threading
import time

from benchmarks.tables import figure, table
from benchmarks.teams import Team
from tests import browser

PAGE_TURNS = 25


def open_page():
    """One team, with the page open and closed in turn, as teams differ by more than it costs."""
    if not browser.available():
        print("\nSkipped the page: it needs Chromium and its driver.")
        return {}
    address = browser.free_address()
    with Team("groupcomm", 2, flags=["--http", address]) as team:
        team.order(("allreduce", 8, 1.0))
        samples = take_turns(address, lambda: team.order("batch")[0][0] * 1e6)
    show("An 8 B allreduce of 2 tasks, with the page", "µs", samples)
    return samples


def take_turns(address, measure):
    samples = {"closed": [], "polled as from another host": [], "open in Chromium on this host": []}
    with browser.open_page("about:blank") as chromium:
        for _ in range(PAGE_TURNS):
            for name, times in samples.items():
                chromium.get(f"http://{address}" if "Chromium" in name else "about:blank")
                time.sleep(0.5)  # for the browser to finish loading
                with polling(address) if "polled" in name else contextlib.nullcontext():
                    times.append(measure())
    return samples


def show(title, unit, samples):
    rows = []
    for name, times in samples.items():
        costs = [time / closed - 1 for time, closed in zip(times, samples["closed"], strict=True)]
        low, median, high = statistics.quantiles(costs)
        rows.append(
            [name, figure(statistics.median(times)), f"{median:+.1%} ({low:+.1%} to {high:+.1%})"]
        )
    table(title, ["page", unit, "cost (quartiles)"], rows)


@contextlib.contextmanager
def polling(address):
    """As the page does, once a second."""

    def poll():
        with contextlib.closing(http.client.HTTPConnection(address)) as connection:
            for pause in itertools.chain([0.25], itertools.repeat(1.0)):
                if stop.wait(pause):
                    return
                connection.request("GET", "/status.json")
                connection.getresponse().read()

    stop, poller = threading.Event(), threading.Thread(target=poll)
    poller.start()
    yield
    stop.set()
    poller.join()
