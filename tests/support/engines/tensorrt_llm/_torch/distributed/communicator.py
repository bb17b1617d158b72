class PPCommNCCL:
    def __init__(self, global_mapping):
        self.mapping = global_mapping

    def send(self, tensor, dest=None): ...

    def recv(self, tensor, src=None): ...
