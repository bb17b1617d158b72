class MpiPoolSession:
    def __init__(self, n_workers):
        self._start_mpi_pool()

    def _start_mpi_pool(self):
        pass
