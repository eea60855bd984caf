"""A webhook's receiver on loopback."""

import contextlib
import http.server
import json
import threading

from tests.support import PATIENCE_S

SECRET = "hunter2"


class Receiver(contextlib.AbstractContextManager):
    """Gives these answers in turn, and then 200. One is a status with its headers, or a fault."""

    def __init__(self, *answers, tls=None):
        self.answers, self.requests, self.messages = list(answers), [], []
        self.was_left, self.is_closed = threading.Event(), threading.Event()
        self.changed = threading.Condition()
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.receiver, self.port = self, self._server.server_port
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.port}/{SECRET}?a=1&b={SECRET}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.is_closed.set()
        self._server.shutdown()
        self._server.server_close()

    def of_type(self, incident_type):
        return [own for own in self.messages if own["kinestream"]["type"] == incident_type]

    def wait_for(self, incident_type):
        with self.changed:
            found = self.changed.wait_for(lambda: self.of_type(incident_type), PATIENCE_S)
        assert found, f"no {incident_type} is among {self.messages}"
        return found


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        receiver = self.server.receiver
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with receiver.changed:
            receiver.requests.append((self.path, self.headers))
            receiver.messages.append(message)
            answer = receiver.answers.pop(0) if receiver.answers else (200, {})
            receiver.changed.notify_all()
        if isinstance(answer, str):
            with contextlib.suppress(OSError):
                getattr(self, answer)()
            receiver.was_left.set()
            return
        self.send_response(answer[0], self.path)  # as servers do, it repeats the secret
        for name, value in answer[1].items():
            self.send_header(name, value)
        self.end_headers()

    def hang(self):
        self.rfile.read()

    def trickle(self):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nSlow: ")
        while not self.server.receiver.is_closed.wait(0.02):
            self.wfile.write(b"z")

    def babble(self):
        self.wfile.write(self.path.encode() + b"\r\n")

    def log_message(self, *_):
        pass
