class Scheduler:
    def __init__(self):
        self.sessions = {}

    def num_running(self):
        return len(self.sessions)

    def num_waiting(self):
        return 0

    num_ready = num_remote_loading = num_waiting

    def end_session(self, session_id):
        self.sessions.pop(session_id, None)

    def finish_kv_transfers_after_worker_drain(self):
        pass

    def shutdown(self):
        pass
