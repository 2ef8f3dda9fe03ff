"""Several hosts on one machine: network namespaces around a bridge. Needs root, ip, tc and nft."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

DRIVER_HOST = "10.77.0.100"


def available():
    tools = all(map(shutil.which, ("ip", "tc", "nft")))
    return tools and subprocess.run(["unshare", "--net", "true"], check=False).returncode == 0


class Hosts:
    """Hosts 0 to count - 1, and `hub`, which holds the bridge and the driver's address.

    With `regions`, host i is on a further bridge, number i % regions, whose link has `between`.
    """

    def __init__(self, count, rate=None, regions=1, between=None):
        self.regions, self.between = regions, between
        self.names = {host: f"groupcomm-{os.getpid()}-{host}" for host in ("hub", *range(count))}
        self.count, self.rate = count, rate
        self._wires = contextlib.ExitStack()

    def prefix(self, host):
        return ["ip", "netns", "exec", self.names[host]]

    def run(self, host, line):
        subprocess.run([*self.prefix(host), *line.split()], check=True)

    def address(self, host):
        return DRIVER_HOST if host == "hub" else f"10.77.0.{host + 1}"

    def __enter__(self):
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _build(self):
        for host, name in self.names.items():
            subprocess.run(["ip", "netns", "add", name], check=True)
            self.run(host, "ip link set lo up")
        self.run("hub", "ip link add name hub0 up type bridge")
        self.run("hub", f"ip address add {DRIVER_HOST}/24 dev hub0")
        for region in range(1, self.regions):
            self.run("hub", f"ip link add name hub{region} up type bridge")
            self.run(
                "hub", f"ip link add name out{region} up master hub0 type veth peer name in{region}"
            )
            self.run("hub", f"ip link set in{region} up master hub{region}")
            self.limit_region(region, self.between)
        for host in range(self.count):
            bridge = f"hub{host % self.regions}"
            port, peer = f"port{host}", f"eth0 netns {self.names[host]}"
            self.run(
                "hub", f"ip link add name {port} up master {bridge} type veth peer name {peer}"
            )
            self.run(host, f"ip address add {self.address(host)}/24 dev eth0")
            self.run(host, "ip link set eth0 up")
            if self.rate:
                self.limit(host, self.rate)

    def limit(self, host, rate):
        self._shape(rate, (host, "eth0"), ("hub", f"port{host}"))

    def limit_region(self, region, rate):
        self._shape(rate, ("hub", f"in{region}"), ("hub", f"out{region}"))

    def _shape(self, rate, *ends):
        for where, device in ends:
            self.run(
                where,
                f"tc qdisc replace dev {device} root tbf rate {rate} burst 128kb latency 50ms",
            )

    def hide_behind_nat(self, host):
        """Give the host a private address, the same for all such hosts, and a router before it."""
        router = f"router{host}"
        self.names[router], self.names[host] = self.names[host], f"{self.names[host]}-private"
        subprocess.run(["ip", "netns", "add", self.names[host]], check=True)
        self.run(
            router, f"ip link add name lan up type veth peer name eth0 netns {self.names[host]}"
        )
        self.run(router, "ip address add 192.168.77.1/24 dev lan")
        self.run(router, "sysctl -qw net.ipv4.ip_forward=1")
        self.run(router, "nft add table ip nat")
        self.run(router, "nft add chain ip nat out { type nat hook postrouting priority 100 ; }")
        self.run(router, "nft add rule ip nat out oifname eth0 masquerade")
        for line in ("link set lo up", "link set eth0 up", "address add 192.168.77.2/24 dev eth0"):
            self.run(host, f"ip {line}")
        self.run(host, "ip route add default via 192.168.77.1")

    def delay(self, host, milliseconds):
        """Hold each packet to or from the host for a while."""
        port = f"port{host}"
        near, far, side = f"near-{port}", f"far-{port}", f"side-{port}"
        self.run("hub", f"ip link add name {side} up type bridge")
        self.run("hub", f"ip link set {port} master {side}")
        script = Path(__file__).with_name("delay.py")
        command = [*self.prefix("hub"), sys.executable, script, near, far, str(milliseconds)]
        wire = self._wires.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        self._wires.callback(wire.kill)
        assert wire.stdout.readline()
        for tap, bridge in ((near, side), (far, "hub0")):
            self.run("hub", f"ip link set {tap} up master {bridge}")

    def drop(self, source, target, matching=""):
        """As `cut`, in one direction only."""
        chain = "add chain ip cut in { type filter hook input priority 0 ; }"
        rule = f"add rule ip cut in ip saddr {self.address(source)} {matching} drop"
        self.run(target, f"nft add table ip cut ; {chain} ; {rule}")

    def mend_between(self, host, peer):
        for near, far in ((host, peer), (peer, host)):
            self.run(near, f"nft insert rule ip cut in ip saddr {self.address(far)} accept")

    def cut(self, some, others, matching="", action="drop"):
        """Drop every packet between the two sides, without a word to either."""
        for near, far in ((some, others), (others, some)):
            for host in near:
                chain = "add chain ip cut in { type filter hook input priority 0 ; }"
                sources = ",".join(map(self.address, far))
                rule = f"add rule ip cut in ip saddr {{ {sources} }} {matching} {action}"
                self.run(host, f"nft add table ip cut ; {chain} ; {rule}")

    def reject(self, some, others):
        """Answer every TCP packet between the two sides with a reset, as some firewalls do."""
        self.cut(some, others, "tcp flags & rst != rst", "reject with tcp reset")

    def mend(self):
        for host in self.names:
            self.run(host, "nft add table ip cut ; delete table ip cut")

    def __exit__(self, *_):
        self._wires.close()
        for name in self.names.values():
            subprocess.run(["ip", "netns", "delete", name], check=False)
