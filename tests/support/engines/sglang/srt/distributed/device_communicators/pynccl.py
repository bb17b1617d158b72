import fake_device


class PyNcclCommunicator:
    def __init__(self, rank):
        self.rank, self.disabled = rank, False

    def all_reduce(self, tensor, op=None):
        fake_device.enqueue(self.rank)

    def outplace_all_reduce(self, in_tensor, out_tensor=None, op=None):
        fake_device.enqueue(self.rank)
        return in_tensor

    def all_gather(self, output_tensor, input_tensor, sizes=None): ...

    def reduce_scatter(self, output_tensor, input_tensor, op=None, sizes=None): ...

    def all_to_all_single(self, output_tensor, input_tensor): ...

    def broadcast(self, tensor, src): ...

    def send(self, tensor, dst): ...

    def recv(self, tensor, src): ...

    def group_start(self): ...

    def group_end(self): ...
