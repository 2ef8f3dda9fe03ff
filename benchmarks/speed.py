"""Speed beside three MPIs and Gloo, in turn within one run. Prints Markdown, and plots."""

import argparse
import contextlib
import json
import statistics
import timeit
from pathlib import Path

import psutil
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from benchmarks.page import open_page
from benchmarks.plot import draw, size_label
from benchmarks.tables import cell, figure, table
from benchmarks.teams import BOTH, CHECKOUT, Team, intel_mpi_runs, race
from groupcomm.algorithms import cost_model
from groupcomm.bench.workloads import BUS_FACTORS
from tests import namespaces

MIB = 1 << 20
SIZES = sorted([MIB, *(8 << 2 * step for step in range(13))])
RESULTS = Path("benchmarks/results")


@contextlib.contextmanager
def teams(libraries, size, **settings):
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(Team(name, size, **settings)) for name in libraries}


def speedups(results, peer):
    return {n: row[peer]["median"] / row["groupcomm"]["median"] for n, row in results.items()}


def least(ratios, smallest=0):
    """The least of the ratios from a size up, and where it is."""
    worst = min((n for n in ratios if n >= smallest), key=ratios.get)
    return f"{ratios[worst]:.2f}, at {size_label(worst)}"


def everyday():
    with Team(BOTH, 2, module="everyday_task") as team:
        found = team.order("measure")[0]
    ratios = speedups(found, "Open MPI")
    rows = [
        [name, *(figure(times["median"]) for times in row.values()), f"{ratios[name]:.2f}"]
        for name, row in found.items()
    ]
    rows += [
        ["**Geometric mean**", "", "", f"**{statistics.geometric_mean(ratios.values()):.2f}**"],
        ["**Least**", "", "", f"**{min(ratios.values()):.2f}**"],
    ]
    headings = ["call", "groupcomm", "Open MPI", "times as fast"]
    table("Everyday calls, 2 tasks, one host, 1 KiB unless stated, µs", headings, rows)
    return found


def through_torch():
    with Team("groupcomm", 2, module="torch_task") as team:
        found = team.order("measure")[0]
    rows = []
    for name in (name for name in found if not name.startswith("idle")):
        idle = found["idle, async_op" if "async_op" in name else "idle"]["median"]
        rows.append([name, cell(found[name]), figure(idle), f"{found[name]['median'] / idle:.2f}"])
    headings = ["call", "µs", "`all_reduce` on a backend that does nothing", "ratio"]
    table("torch.distributed, 2 tasks, 1 KiB", headings, rows)
    return found


def allreduce(tcp=False):
    libraries = ["groupcomm", "Open MPI", *["Intel MPI", "MPICH"] * (not tcp), "Gloo"]
    if not tcp and not intel_mpi_runs():
        print("\nSkipped Intel MPI: it is not in .venv-impi, or does not run here.")
        libraries.remove("Intel MPI")
    found = {}
    for size in (2, 4):
        with teams(libraries, size, tcp=tcp) as entries:
            results = found[size] = {n: race(entries, "allreduce", n) for n in SIZES}
        rows = ([size_label(n), *map(cell, row.values())] for n, row in results.items())
        table(
            f"allreduce, {size} tasks, {'TCP' if tcp else 'one host'}, µs",
            ["size", *libraries],
            rows,
        )
        print()
        for peer in libraries[1:]:
            ratios = speedups(results, peer)
            mean = statistics.geometric_mean(ratios.values())
            large = f"; least from 1 MiB up {least(ratios, MIB)}" if tcp else ""
            print(f"- {mean:.2f} times {peer}; least {least(ratios)}{large}")
    return found


def other_collectives():
    found, rows = {}, []
    for size in (2, 4):
        with teams(["groupcomm", "Open MPI"], size) as entries:
            for collective in list(BUS_FACTORS)[1:]:
                sizes = SIZES[:1] if collective == "barrier" else SIZES
                results = found[f"{collective} {size}"] = {
                    n: race(entries, collective, n) for n in sizes
                }
                ratios = speedups(results, "Open MPI")
                losses = ", ".join(f"{size_label(n)} ({r:.2f})" for n, r in ratios.items() if r < 1)
                smallest = " / ".join(figure(times["median"]) for times in results[8].values())
                mean = statistics.geometric_mean(ratios.values())
                large = least(ratios, MIB) if MIB in ratios else ""
                rows.append([collective, size, f"{mean:.2f}", large, smallest, losses or "none"])
    headings = [
        "collective",
        "tasks",
        "times Open MPI",
        "least from 1 MiB up",
        "8 B, µs: ours / theirs",
        "where Open MPI wins",
    ]
    table("Other collectives, one host", headings, rows)
    return found


def beside_a_copy():
    """In these calls each task writes a whole result, so both copy at once too."""
    found, rows = {}, []
    with teams(["groupcomm", "Open MPI"], 2) as entries, Team("groupcomm", 2) as copier:
        for nbytes in SIZES[-2:]:
            for collective in ("allreduce", "alltoall"):
                times = race({**entries, "copy": (copier, "copy")}, collective, nbytes, 0.1)
                found[name := f"{collective}, {size_label(nbytes)}"] = times
                ratio = times["groupcomm"]["median"] / times["copy"]["median"]
                rows.append([name, *map(cell, in_ms(times).values()), f"{ratio:.2f}"])
    headings = ["call", "groupcomm", "Open MPI", "a copy in each task", "in copies"]
    table("The largest sizes beside `numpy.copyto`, 2 tasks, ms", headings, rows)
    return found


def slow_links():
    if not namespaces.available():
        print("\nSkipped the 1 Gbit/s links: they need root, ip, tc and nft.")
        return {}
    found, rows, nbytes = {}, [], 16 * MIB
    for count in (4, 2):
        with (
            namespaces.Hosts(count, "1gbit") as hosts,
            teams(["groupcomm", "Gloo"], 4, hosts=hosts) as entries,
        ):
            for collective, *form in (
                ["allreduce"],
                ["broadcast"],
                ["allreduce", "bfloat16"],
                ["allreduce", "int8"],
                ["allreduce", "beside 200 ms of other work"],
            ):
                entrants = {"groupcomm": (entries["groupcomm"], *form)} if form else entries
                name = f"{count} hosts, {' '.join([collective, *form])}"
                times = found[name] = race(entrants, collective, nbytes)
                ours, gloo = times["groupcomm"], times.get("Gloo", times["groupcomm"])
                wire = nbytes * 8 / 1e3 * BUS_FACTORS[collective](count)
                cells = [cell({k: v / 1e3 for k, v in times.items()}) for times in (ours, gloo)]
                ratios = f"{wire / ours['median']:.0%}", f"{gloo['median'] / ours['median']:.2f}"
                rows.append([name, cells[0], *(("", "", "") if form else (cells[1], *ratios))])
    table(
        "4 tasks on 1 Gbit/s links, 16 MiB, ms",
        ["call", "groupcomm", "Gloo", "of the wire's limit", "times Gloo"],
        rows,
    )
    return found


def delayed_links():
    if not namespaces.available():
        print("\nSkipped the delayed links: they need root, ip, tc and nft.")
        return {}
    found, rows = {}, []
    for round_trip in (20, 100):
        with namespaces.Hosts(2) as hosts:
            hosts.delay(1, round_trip / 2)
            with teams(["groupcomm", "Gloo", "TCP"], 2, hosts=hosts) as entries:
                for collective in ("allreduce", "allgather"):
                    name = f"{round_trip} ms, {collective}"
                    nbytes = 32 * MIB * (1 + (collective == "allgather"))
                    times = found[name] = in_ms(race(entries, collective, nbytes, batches=5))
                    ratio = times["TCP"]["median"] / times["groupcomm"]["median"]
                    rows.append([name, *map(cell, times.values()), f"{ratio:.2f}"])
    headings = ["round trip and call", "groupcomm", "Gloo", "a TCP stream", "times the stream"]
    table("2 hosts that send each other 32 MiB, ms", headings, rows)
    return found


def in_ms(times):
    return {name: {k: v / 1e3 for k, v in each.items()} for name, each in times.items()}


@contextlib.contextmanager
def plain_and_encrypted(size, **settings):
    with (
        Team("groupcomm", size, settings={"GROUPCOMM_TLS": "0"}, **settings) as plain,
        Team("groupcomm", size, settings={"GROUPCOMM_TLS": "1"}, **settings) as tls,
    ):
        yield {"TCP": plain, "TLS": tls}


def cipher_rate():
    """The bytes a second that one core encrypts with the links' OpenSSL, at best."""
    cipher, data, nonce = AESGCM(bytes(16)), bytes(120 << 10), bytes(12)
    timings = timeit.repeat(lambda: cipher.encrypt(nonce, data, None), number=50, repeat=20)
    return 50 * len(data) / min(timings)


def encryption():
    found, rows, large = {"cipher": cipher_rate()}, [], 16 * MIB

    def add(name, times, verdict):
        found[name] = times
        rows.append([name, *map(cell, times.values()), verdict])

    for size in (2, 4):
        with plain_and_encrypted(size, tcp=True) as entries:
            times = in_ms(race(entries, "allreduce", large, 0.2))
            share = times["TCP"]["median"] / times["TLS"]["median"]
            add(f"16 MiB, {size} tasks, loopback, ms", times, f"{share:.0%} of TCP's speed")
            for nbytes in (8, 1024):
                times = race(entries, "allreduce", nbytes, 0.05)
                ratio = times["TLS"]["median"] / times["TCP"]["median"]
                name = f"{size_label(nbytes)}, {size} tasks, loopback, µs"
                add(name, times, f"{ratio:.2f} times as long")
    if not namespaces.available():
        print("\nSkipped the encrypted 1 Gbit/s links: they need root, ip, tc and nft.")
    for count in (2, 4) * namespaces.available():
        with (
            namespaces.Hosts(count, "1gbit") as hosts,
            plain_and_encrypted(count, hosts=hosts) as entries,
        ):
            times = in_ms(race(entries, "allreduce", large))
        share = large * 8 / 1e6 * BUS_FACTORS["allreduce"](count) / times["TLS"]["median"]
        add(f"16 MiB, {count} hosts, 1 Gbit/s, ms", times, f"{share:.0%} of the wire's limit")
    table("Encrypted allreduce", ["allreduce", "plain TCP", "TLS", "TLS reaches"], rows)
    found |= beside_gloo_in_clear() if namespaces.available() else {}
    print(f"\nOne core does AES-128-GCM at {found['cipher'] / 1e9:.1f} GB/s.")
    return found


def beside_gloo_in_clear():
    found, rows = {}, []
    for gigabits in (1, 5, 10):
        with (
            namespaces.Hosts(2, f"{gigabits}gbit") as hosts,
            Team("groupcomm", 2, hosts=hosts, settings={"GROUPCOMM_TLS": "1"}) as ours,
            Team("Gloo", 2, hosts=hosts) as gloo,
        ):
            times = in_ms(race({"groupcomm": ours, "Gloo": gloo}, "allreduce", 32 * MIB, 0.1))
        found[f"{gigabits} Gbit/s"] = times
        ratio = times["Gloo"]["median"] / times["groupcomm"]["median"]
        rows.append([f"{gigabits} Gbit/s", *map(cell, times.values()), f"{ratio:.2f}"])
    headings = ["link", "groupcomm with TLS", "Gloo in clear", "times as fast"]
    table("2 hosts, an allreduce of 32 MiB, ms", headings, rows)
    return found


def many_arrays():
    found, rows = {}, []
    for size in (2, 4):
        with Team("groupcomm", size) as one, Team("groupcomm", size) as many:
            for each in (256, 1024, 4096, 16384):
                rows.append([size_label(each), size])
                for forms in (("array", "dict"), ("out", "dict, out")):
                    entries = dict(zip(forms, zip((one, many), forms, strict=True), strict=True))
                    times = found[f"{size} {each} {forms[1]}"] = race(
                        entries, "allreduce", 200 * each
                    )
                    array, parts = (entry["median"] for entry in times.values())
                    rows[-1] += [f"{figure(parts)} / {figure(array)}", f"{parts / array:.1f}"]
    headings = ["each array", "tasks", "dict / one array", "ratio", "the same with out=", "ratio"]
    table("A dict of 200 arrays, µs", headings, rows)
    return found


def memory():
    rows = []
    for tcp in (False, True):
        for form in ("out", "in place"):
            for nbytes in (128 * MIB, 1280 * MIB):
                with Team("groupcomm", 2, tcp=tcp) as team:
                    (times,) = race({"": (team, form)}, "allreduce", nbytes).values()
                    extra = max(team.order("memory")) - (form == "in place") * nbytes / MIB
                name = f"{'TCP' if tcp else 'shared memory'}, {form}"
                rows.append(
                    [name, size_label(nbytes), figure(times["median"] / 1e3), f"{extra:.1f}"]
                )
    table(
        "Memory, 2 tasks",
        ["allreduce", "size", "ms", "MiB beyond input, output and undo copy"],
        rows,
    )
    return rows


def forecast():
    rows = []
    for hosts in (64, 1024):
        placement = cost_model.Placement(tuple((rank,) for rank in range(hosts)))
        for nbytes in (8, MIB, 128 * MIB):
            name = cost_model.pick_allreduce(placement, nbytes)
            seconds = cost_model.allreduce_costs(placement, nbytes)[name]
            rows.append([f"{hosts:,}", size_label(nbytes), name, figure(seconds * 1e3)])
    table("Forecast, not measured", ["hosts", "size", "algorithm", "ms"], rows)
    return rows


PARTS = {
    "everyday": everyday,
    "torch": through_torch,
    "allreduce": allreduce,
    "tcp": lambda: allreduce(tcp=True),
    "others": other_collectives,
    "copy": beside_a_copy,
    "links": slow_links,
    "delay": delayed_links,
    "tls": encryption,
    "page": open_page,
    "dict": many_arrays,
    "memory": memory,
    "forecast": forecast,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    RESULTS.mkdir(exist_ok=True)
    parts = parser.parse_args().only
    print(f"Measuring the groupcomm in {CHECKOUT}.", flush=True)
    for part in parts:
        before = psutil.cpu_times()
        found = PARTS[part]()
        after = psutil.cpu_times()
        stolen = (after.steal - before.steal) / max(sum(after) - sum(before), 1e-9)
        print(f"\nThe hypervisor took {stolen:.0%} of the processors' time.", flush=True)
        (RESULTS / f"{part}.json").write_text(json.dumps(found, indent=1))
        if part == "allreduce":
            draw(found, Path("docs/allreduce.png"))


if __name__ == "__main__":
    main()
