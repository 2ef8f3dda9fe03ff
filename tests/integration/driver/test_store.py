"""The driver's state under `kill -9` and on a full disk."""

import contextlib
import itertools
import random
import subprocess
import threading

import pytest
import zmq

import groupcomm
from groupcomm.driver.store import RevocationStore
from groupcomm.protocol import codec
from groupcomm.protocol import messages as m
from groupcomm.transport.keys import Keys
from tests import ROOT, namespaces
from tests.cluster import until


def found_groups(cluster, prefix, welcomed):
    """One write after another, each acknowledged by a welcome, until the driver has gone."""
    with zmq.Context() as context, contextlib.ExitStack() as sockets:
        for batch in itertools.count():
            dealers = {f"{prefix}-{batch}-{i}": context.socket(zmq.DEALER) for i in range(3)}
            for name, dealer in dealers.items():
                sockets.callback(dealer.close, 0)
                dealer.routing_id = name.encode()
                dealer.connect(cluster.address)
                dealer.send(codec.encode(m.Hello(name, "w0", m.Contact("x" * 1500))))
            for name, dealer in dealers.items():
                while not dealer.poll(50):
                    if cluster.daemon.poll() is not None:
                        return
                assert isinstance(codec.decode(dealer.recv()), m.Welcome)
                welcomed.append(name)


def stored_versions(folder):
    with groupcomm.Driver(state=folder) as driver:
        return {name: group["version"] for name, group in driver.status()["groups"].items()}


def test_nothing_acknowledged_is_lost_to_a_kill_among_writes(cluster, tmp_path):
    welcomed, draw = [], random.Random(0)
    for life in range(5):
        cluster.start_daemon("--state", tmp_path, stderr=subprocess.DEVNULL)
        goal = len(welcomed) + draw.randrange(1, 40)
        founder = threading.Thread(target=found_groups, args=(cluster, life, welcomed))
        founder.start()
        until(lambda goal=goal: len(welcomed) >= goal)
        cluster.kill_daemon()
        founder.join()
    assert stored_versions(tmp_path).items() >= dict.fromkeys(welcomed, 1).items()


@pytest.mark.skipif(not namespaces.available(), reason="needs root")
def test_on_a_full_disk_the_driver_stops_with_the_cause_and_loses_nothing(cluster, tmp_path):
    disk, kept, welcomed = tmp_path / "disk", tmp_path / "kept", []
    disk.mkdir()
    shell = (
        f'mount -t tmpfs -o size=200k tmpfs {disk}; "$@"; code=$?; cp -r {disk} {kept}; exit $code'
    )
    prefix = "unshare", "--mount", "sh", "-c", shell, "sh"
    with (tmp_path / "log").open("w") as log:
        cluster.start_daemon("--state", disk, prefix=prefix, stderr=log)
    found_groups(cluster, "g", welcomed)
    last_words = (tmp_path / "log").read_text().splitlines()[-1]
    assert cluster.daemon.returncode == 1 and "disk is full" in last_words
    assert welcomed and stored_versions(kept).items() >= dict.fromkeys(welcomed, 1).items()


def test_the_users_file_of_revocations_opens_in_format_2():
    store = RevocationStore(Keys("a secret"))
    store.path.parent.mkdir(parents=True)
    store.path.write_bytes((ROOT / "tests" / "fixtures" / "driver-state-2.sqlite").read_bytes())
    assert [each.revocation.site for each in store.read()] == ["a"]
