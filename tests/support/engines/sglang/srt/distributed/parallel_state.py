import torch.distributed as dist
from sglang.srt.distributed.device_communicators.pynccl import PyNcclCommunicator


class GroupCoordinator:
    def __init__(
        self, group_ranks, local_rank, torch_distributed_backend, group_name=None, rank_offset=0, max_world_size=None
    ):
        (self.ranks,), self.rank_in_group, self.unique_name = group_ranks, local_rank, f"{group_name}:0"
        self.device_group, self.cpu_group = (dist.new_group(self.ranks) for _ in range(2))
        self.pynccl_comm = PyNcclCommunicator(local_rank)
        self.ca_comm = self.qr_comm = self.pymscclpp_comm = self.torch_symm_mem_comm = self.pcie_ipc_comm = None
        self.mq_broadcaster = None

    def _all_reduce_out_place(self, input_, outplace_all_reduce_method):
        return self.pynccl_comm.outplace_all_reduce(input_)

    def _flashinfer_allreduce(self, input_): ...
