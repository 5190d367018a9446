"""A stand-in for an engine's API, for the releases of Docker and Podman that tests/containers does not have."""

import contextlib
import http.server
import json
import socketserver
import threading


@contextlib.contextmanager
def stand_in_engine(address, answer):
    """Every question gets `answer`, and every order is refused. Yields the body of each request, or {}."""
    asked = []

    class Engine(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append({})
            self.wfile.write(f"HTTP/1.0 200 OK\r\n\r\n{json.dumps({'ApiVersion': '1.47', **answer})}".encode())

        def do_POST(self):
            asked.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}"))
            self.wfile.write(b"HTTP/1.0 500 Refused\r\n\r\n")

    with socketserver.UnixStreamServer(str(address), Engine) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield asked
        finally:
            server.shutdown()
