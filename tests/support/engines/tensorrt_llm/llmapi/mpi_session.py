import os


class MpiPoolSession:
    def __init__(self, n_workers):
        self._start_mpi_pool()

    def _start_mpi_pool(self):
        self.forwarded = {name: value for name, value in os.environ.items() if name.startswith(("TRTLLM", "TLLM"))}
