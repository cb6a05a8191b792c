"""`probe attach`: watch a process that is already running."""

import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress

import psutil

from probe_lsp.analysis.text import printable
from probe_lsp.daemon import attaching, processes
from probe_lsp.daemon.attaching import Refusal
from probe_lsp.errors import OptionError, ProbeError
from probe_lsp.trace.mailbox import Letter, Reply


def add_target(parser: ArgumentParser) -> None:
    parser.add_argument("pid", type=int, help="a training process, or a launcher for all its workers")
    parser.add_argument(
        "--wait", type=float, default=10, metavar="SECONDS", help="how long to wait for its next step (default: 10)"
    )


def add_arguments(parser: ArgumentParser) -> None:
    add_target(parser)
    parser.add_argument("--dir", help="where traces go, or a run to join (default: .probe where the process runs)")


def main(args: Namespace) -> int:
    workers = chosen_workers(args)
    attaching.clear_old_mail()
    options = None
    asked: list[psutil.Process] = []
    outcomes: dict[psutil.Process, Letter | Reply] = {}
    try:
        for worker in workers:
            if run := processes.run_of(worker):
                outcomes[worker] = Reply(0, "attached", str(run))
                continue
            try:
                options = options or attaching.options_for(worker, args.dir)
                if not processes.is_watched(worker):
                    asked.append(worker)
                outcomes[worker] = attaching.ask_to_attach(worker, options)
            except Refusal as refusal:
                outcomes[worker] = Reply(0, "failed", str(refusal))
        return await_replies("attach", outcomes, args.wait)
    except KeyboardInterrupt:
        for worker in asked:
            with suppress(Refusal):
                attaching.ask_to_detach(worker)
        raise


def chosen_workers(args: Namespace) -> list[psutil.Process]:
    if not args.wait >= 0:
        raise OptionError(f"--wait must be 0 or more seconds, not {args.wait:g}")
    return attaching.workers_at(args.pid)


def await_replies(wish: str, outcomes: dict[psutil.Process, Letter | Reply], seconds: float) -> int:
    """Print a line for each process, and raise one error for all that failed."""
    deadline = time.monotonic() + seconds
    failures: dict[str, list[str]] = {}
    for worker, outcome in outcomes.items():
        reply = outcome if isinstance(outcome, Reply) else attaching.reply_to(worker, outcome, deadline)
        if reply.state == "queued":
            print(f"queued: process {worker.pid} will be {wish}ed {reply.detail}", flush=True)
        elif reply.state != f"{wish}ed":
            cause = reply.detail if reply.state == "failed" else f"it was {reply.state} by another command"
            failures.setdefault(cause, []).append(str(worker.pid))
        elif wish == "attach":
            how = "attached to" if isinstance(outcome, Letter) else "already watching"
            print(printable(f"{how} process {worker.pid}: {reply.detail}"), flush=True)
        else:
            print(f"detached from process {worker.pid}", flush=True)
    if failures:
        verb = "attach to" if wish == "attach" else "detach from"
        raise ProbeError("; ".join(f"cannot {verb} {', '.join(pids)}: {cause}" for cause, pids in failures.items()))
    return 0
