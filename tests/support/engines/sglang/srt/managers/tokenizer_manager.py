from types import SimpleNamespace


class TokenizerManager:
    def __init__(self, server_args=None, port_args=None):
        self.rid_to_state, self._server_stop_hook, self.elastic_worker_count = {}, None, 1
        self.disaggregation_mode = SimpleNamespace(name="NULL")

    def send(self, rid):
        self.rid_to_state[rid] = SimpleNamespace(obj=SimpleNamespace(stream=True))
        self._mark_state_dispatched(rid)

    def _mark_state_dispatched(self, rid): ...

    async def _handle_batch_output(self, recv_obj):
        for rid, reason in zip(recv_obj.rids, recv_obj.finished_reasons, strict=True):
            if reason:
                del self.rid_to_state[rid]

    def _handle_abort_req(self, recv_obj):
        del self.rid_to_state[recv_obj.rid]


class SignalHandler:
    def running_phase_sigquit_handler(self, signum=None, frame=None): ...
