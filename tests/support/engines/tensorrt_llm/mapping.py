from tensorrt_llm import _utils


class Mapping:
    """Every rank is in the one group, whichever kind is asked for."""

    def __init__(self, rank):
        self.rank, self.world_size = rank, _utils.global_mpi_size()
        self.tp_group = self.pp_group = list(range(self.world_size))

    def next_pp_rank(self):
        return (self.rank + 1) % self.world_size

    def prev_pp_rank(self):
        return (self.rank - 1) % self.world_size
