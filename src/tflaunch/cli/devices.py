from __future__ import annotations

import os
import sys

import click
from msgspec.structs import replace

from tflaunch.cli.options import print_json
from tflaunch.cuda.builds import read_build
from tflaunch.cuda.libraries import tensorflow_site
from tflaunch.host.faults import NO_DRIVER
from tflaunch.host.leases import lease_folders, live_leases
from tflaunch.host.model import Gpu, Host
from tflaunch.host.nvml import Query
from tflaunch.host.processes import descends_from
from tflaunch.host.read import read_host
from tflaunch.host.usable import as_usable_by
from tflaunch.plan.neighbours import unlisted_mib
from tflaunch.plan.visibility import Visibility, find_visibility
from tflaunch.protocol.errors import GpuUnavailable

CLOSE_LINKS = {"nvlink": "NVLink to", "switch": "one PCIe switch with"}


@click.command("devices")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, which `plan --host` reads.")
def command(as_json: bool) -> None:
    """List this machine's GPUs, and who is using them."""
    host = read_host(os.environ, Query(links=True, utilization=True, processes=True))
    host = as_usable_by(read_build(tensorflow_site()), host, os.environ)
    visibility = find_visibility(replace(host, leases=live_leases(lease_folders(os.environ))), os.environ)
    if as_json:
        print_json(visibility.host)
    elif host.gpus:
        _print_table(visibility)
    elif not host.fault or host.fault.code == NO_DRIVER:
        click.echo(f"No GPU: {host.fault.cause if host.fault else 'the driver lists none'}.")
    if host.fault and host.fault.code != NO_DRIVER:
        raise GpuUnavailable(host.fault.cause, host.fault.fix)


def _print_table(visibility: Visibility) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    host = visibility.host
    headings = ("GPU", "Name", "UUID", "Free / total MiB", "Use", "Compute")
    table = Table(*(Column(heading, no_wrap=True) for heading in headings), "Notes", box=None, pad_edge=False)
    for gpu in host.devices:
        table.add_row(
            gpu.label,
            gpu.name,
            gpu.uuid[:12],
            "unknown" if gpu.memory_total_mib is None else f"{gpu.memory_free_mib} / {gpu.memory_total_mib}",
            "" if gpu.utilization is None else f"{gpu.utilization}%",
            gpu.compute_capability,
            "\n".join(filter(None, [visibility.outside.get(gpu.label), *_notes(gpu, host)])),
        )
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 400)
    console.print(table)
    console.print(
        f"Driver {host.driver_version}." + (" GPU indices are the container's own." if visibility.local_indices else "")
    )


def _notes(gpu: Gpu, host: Host) -> list[str]:
    notes = [gpu.fault.cause] if gpu.fault else ["MIG mode"] if gpu.mig_enabled else []
    if gpu.caution:
        notes.append(gpu.caution.cause)
    if gpu.compute_mode == "exclusive_process":
        notes.append("MPS" if gpu.mps else "exclusive-process mode")
    links = {
        link.first if link.second == gpu.uuid else link.second: link.kind
        for link in host.links
        if gpu.uuid in (link.first, link.second)
    }
    for kind, words in CLOSE_LINKS.items():
        if peers := [other.label for other in host.gpus if links.get(other.uuid) == kind]:
            notes.append(f"{words} {'all' if 1 < len(peers) == len(host.gpus) - 1 else ', '.join(peers)}")
    for lease in host.leases:
        if gpu.uuid in lease.uuids:
            state = "awaited" if lease.waiting else "held" if lease.exclusive else "shared"
            booked = f", {lease.booked_mib[gpu.uuid]} MiB reserved" if gpu.uuid in lease.booked_mib else ""
            notes.append(f"{state} by {lease.owner}{booked}")
    holders = [lease for lease in host.leases if gpu.uuid in lease.uuids and not lease.waiting]
    holder_pids = {lease.pid for lease in holders if lease.machine == os.uname().nodename}
    for process in gpu.processes or ():
        if not any(descends_from(process.pid, holder) for holder in holder_pids):
            notes.append(f"used by {process.owner}" + (f", {process.memory_mib} MiB" if process.memory_mib else ""))
    if not holders and (unlisted := unlisted_mib(gpu)):
        notes.append(f"{unlisted} MiB used by processes that the driver does not list")
    return notes
