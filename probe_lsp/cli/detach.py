"""`probe detach`: finish a process's trace and take every hook out, while it goes on."""

from argparse import ArgumentParser, Namespace

from probe_lsp.cli.attach import add_target, await_replies, chosen_workers
from probe_lsp.daemon import attaching, processes
from probe_lsp.errors import ProbeError


def add_arguments(parser: ArgumentParser) -> None:
    add_target(parser)


def main(args: Namespace) -> int:
    workers = [
        each for each in chosen_workers(args) if processes.is_watched(each) or attaching.is_asked_to_attach(each)
    ]
    if not workers:
        raise ProbeError(f"probe is not watching process {args.pid}")
    return await_replies("detach", {worker: attaching.ask_to_detach(worker) for worker in workers}, args.wait)
