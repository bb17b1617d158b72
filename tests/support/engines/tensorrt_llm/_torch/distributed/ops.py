import fake_device


class AllReduce:
    def __init__(self, mapping, kernel=fake_device.enqueue):
        self.mapping, self._kernel = mapping, kernel

    def forward(self, input, *, all_reduce_params=None):
        if all_reduce_params is None or all_reduce_params.enable_allreduce:
            self._kernel(self.mapping.rank)
        return input


class MoEAllReduce:
    def forward(self, input, *, all_reduce_params): ...


def allgather(input, mapping, dim=-1, sizes=None): ...


def reducescatter(input, mapping, dim=-1, sizes=None): ...
