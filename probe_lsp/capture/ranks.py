"""All that a process does only because it is one rank of a job."""

import torch
from torch.nn import Module

from probe_lsp.capture.blame import Blame
from probe_lsp.capture.clock import Clock
from probe_lsp.capture.job import Job, is_distributed
from probe_lsp.capture.models import Models, Root
from probe_lsp.capture.peers import PATIENCE_SECONDS, Peers
from probe_lsp.capture.recorder import Recorder
from probe_lsp.capture.replicas import Replicas
from probe_lsp.capture.shards import Shards, can_be_made_whole
from probe_lsp.capture.sites import Place, Sites
from probe_lsp.capture.tape import Tape
from probe_lsp.capture.unit_checks import UnitChecks


class Ranks:
    def __init__(self, peers: Peers, replicas: Replicas) -> None:
        self.peers, self.replicas = peers, replicas
        self.blame = Blame(peers)
        self.shards = Shards(peers)
        self.units = UnitChecks()
        peers.arrive()

    @classmethod
    def of_this_job(
        cls, job: Job, recorder: Recorder, models: Models, sites: Sites, tape: Tape, clock: Clock
    ) -> Ranks | None:
        if not is_distributed():
            return None
        recorder.start()
        # The trace may have begun before the process group did.
        job.join(has_written=True)
        if job.folder is None:
            return None
        peers = Peers(job, torch.distributed.get_rank(), lambda: clock.step)
        return cls(peers, Replicas(peers, models, sites, tape, clock, recorder.add))

    def enter_root(self, root: Root, module: Module, place: Place) -> None:
        if root.calls == 1 and root.sharded_by and can_be_made_whole(module):
            self.shards.meet(module)
            self.units.meet(module, root.paths)
        if root.parameter_names and torch.is_grad_enabled() and is_distributed():
            self.replicas.note_call(root, module, place)

    def end_step(self) -> None:
        self.replicas.end_step()
        self.units.end_step()

    def poll(self) -> None:
        """Called in the background."""
        self.peers.stay()
        self.blame.poll()
        self.shards.poll()
        self.replicas.poll()
        self.peers.sweep()

    def close(self) -> None:
        self.units.close()
        self.replicas.close()
        self.peers.job.within(PATIENCE_SECONDS, self._leave)

    def _leave(self) -> None:
        self.replicas.finish()
        self.peers.leave()
