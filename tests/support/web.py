"""Web servers on loopback."""

import threading
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer


def serving(folder, status_of=lambda path: None, without_length=False, length_of=None):
    """Serves a folder on loopback, with range requests, and yields its URL.

    If ``status_of(path)`` returns a status, that error is sent instead of the file. If ``length_of()``
    returns a number, a reply is cut to so many bytes.
    """

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            if status := status_of(self.path):
                return self.send_error(status)
            if "Range" not in self.headers and (self.command == "HEAD" or not length_of):
                return super().send_head()
            first, last = map(int, self.headers.get("Range", "0-999999999").removeprefix("bytes=").split("-"))
            data = (folder / self.path[1:]).read_bytes()[first : last + 1][: length_of and length_of()]
            self.send_response(206 if "Range" in self.headers else 200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)
            return None

        def send_header(self, name, value):
            if not (without_length and name == "Content-Length"):
                super().send_header(name, value)

        def log_message(self, *arguments):
            pass

    return _running(partial(Handler, directory=folder))


def answering(answer):
    """Serves the status and the body that ``answer(path, headers)`` returns, and yields its URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = answer(self.path, self.headers)
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    return _running(Handler)


@contextmanager
def _running(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket.listen(128)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
