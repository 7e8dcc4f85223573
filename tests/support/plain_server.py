"""A server that answers as a test tells it to."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


@pytest.fixture
def plain_server():
    """Starts a server whose `answer(path, headers, body)` gives a status, a text and any headers."""
    servers = []

    def start(answer):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
                status, text, *headers = answer(self.path, self.headers, body)
                self.send_response(status)
                for header in headers:
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(text.encode())

            do_POST = do_GET

            def log_message(self, *_):
                pass

        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def stream(tokens, reason="length"):
    time.sleep(0.02)
    chunk = {"choices": [{"text": "a", "finish_reason": reason}], "usage": {"completion_tokens": tokens}}
    return 200, f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
