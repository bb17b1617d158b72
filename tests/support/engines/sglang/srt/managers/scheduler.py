"""The loop spins and broadcasts. A request is the number of steps that it needs, or a word of command."""

import time
from types import SimpleNamespace

import fake_device
import torch
import torch.distributed as dist
from sglang.srt.distributed.parallel_state import GroupCoordinator


def _batch(name, reqs):
    mode = SimpleNamespace(name=name, is_extend_without_speculative=lambda: name == "EXTEND")
    return SimpleNamespace(reqs=reqs, forward_mode=mode, extend_num_tokens=100 * len(reqs))


class Scheduler:
    def __init__(self, server_args=None, port_args=None):
        self.rank, self.ranks = dist.get_rank(), list(range(dist.get_world_size()))
        self.tp_group = GroupCoordinator([self.ranks], self.rank, "nccl", group_name="tp")
        self.waiting_queue, self.running_reqs, self.chunked_reqs, self.prefill_launched_reqs = [], [], [], []
        self.disagg_prefill_transfer_queue, self.kv_release_gate = [], None
        self.pause_state, self.grammar_manager = SimpleNamespace(paused=False), SimpleNamespace(grammar_queue=[])
        self.inbox, self.has_room, self.serves_peers, self.gracefully_exit = [], True, False, False

    def event_loop_normal(self):
        while not self.gracefully_exit:
            self.ingest_requests()
            if batch := None if self.pause_state.paused else self.get_next_batch_to_run():
                self.process_batch_result(batch, self.run_batch(batch))
            time.sleep(0.02)

    def ingest_requests(self, stop_at_pause=False):
        received = [self.inbox.pop(0) if self.inbox else None]
        dist.broadcast_object_list(received, 0, self.tp_group.cpu_group)
        if received[0] is not None:
            self._process_input_request(received[0])

    def _process_input_request(self, recv_req):
        if recv_req == "shutdown":
            self.handle_shutdown(recv_req)
        elif recv_req in ("pause", "continue"):
            self.pause_state.paused = recv_req == "pause"
        elif recv_req in ("serve peers", "admit"):
            self.serves_peers = recv_req == "serve peers"
        elif recv_req == "hand over":
            self.disagg_prefill_transfer_queue.append(recv_req)
        else:
            self.waiting_queue.append(recv_req)

    def get_next_batch_to_run(self):
        if self.serves_peers:
            return _batch("IDLE", [])
        if self.waiting_queue and self.has_room and not self.disagg_prefill_transfer_queue:
            self.running_reqs.append(self.waiting_queue.pop(0))
            return _batch("EXTEND", self.running_reqs[-1:])
        return _batch("DECODE", self.running_reqs) if self.running_reqs else None

    def forward(self):
        self.tp_group._all_reduce_out_place(torch.ones(4), "pynccl")

    def run_batch(self, batch, pp_proxy_tensors=None):
        self.forward()
        return SimpleNamespace(can_run_cuda_graph=False)

    def process_batch_result(self, batch, result):
        fake_device.synchronize(self.rank, self.ranks)
        if batch.forward_mode.name == "DECODE":
            self.running_reqs = [left - 1 for left in self.running_reqs if left > 1]

    def handle_shutdown(self, recv_req):
        self.gracefully_exit = True

    def handle_peer_shutdown(self): ...
