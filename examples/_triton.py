"""The part of a Triton server that shows from outside: its metrics. The first argument is the port."""

import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer


class Statistics:
    active = waiting = iterations = finished = 0
    latency_s = 0.0


class _Page(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(
            f"""nv_trt_llm_request_metrics{{model="tensorrt_llm",request_type="active"}} {Statistics.active}
nv_inference_pending_request_count{{model="tensorrt_llm"}} {Statistics.waiting}
nv_trt_llm_general_metrics{{model="tensorrt_llm",general_type="iteration_counter"}} {Statistics.iterations}
nv_inference_request_success{{model="ensemble"}} {Statistics.finished}
nv_inference_request_duration_us{{model="ensemble"}} {Statistics.latency_s * 1e6:.0f}
""".encode()
        )

    def log_message(self, format: str, *args: object) -> None:
        pass


def serve_metrics() -> None:
    signal.alarm(300)  # nothing outlives the demo for long, even if it is killed
    server = HTTPServer(("127.0.0.1", int(sys.argv[1])), _Page)
    threading.Thread(target=server.serve_forever, daemon=True).start()
