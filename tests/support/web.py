"""A web server on loopback that serves a folder, and misbehaves when told to."""

import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class LoopbackServer(ThreadingHTTPServer):
    """It serves on a free port for the length of a `with` block."""

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Server(LoopbackServer):
    """It answers the next requests with the statuses in `failures`; 0 closes the connection instead."""

    request_queue_size = 128

    def __init__(self, folder, handler=None):
        super().__init__(partial(handler or Handler, directory=folder))
        self.folder, self.url = Path(folder), f"http://127.0.0.1:{self.server_port}"
        self.requests, self.failures, self.refused, self.aliases = [], [], {}, {}
        self.ranges, self.etags, self.types = True, True, {}

    def handle_error(self, *_):
        """Clients hang up on purpose."""


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(f"{self.command} {self.path}")
        try:
            status = server.refused.get(self.path) or server.failures.pop()
        except IndexError:
            self.answer()
        else:
            if status:
                self.send_error(status)

    do_HEAD = do_GET

    def answer(self):
        name = next((name for part, name in self.server.aliases.items() if part in self.path), self.path)
        path = Path(self.translate_path(name))
        if path.is_file():
            self.send_file(path)
        else:
            getattr(SimpleHTTPRequestHandler, f"do_{self.command}")(self)

    def send_file(self, path):
        body, status = path.read_bytes(), path.stat()
        headers = {"Last-Modified": self.date_time_string(status.st_mtime)}
        headers["Content-Type"] = self.server.types.get(path.name) or self.guess_type(path)
        if self.server.etags:
            headers["ETag"] = f'"{status.st_mtime_ns}-{status.st_size}"'
        span = self.server.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if span:
            headers["Content-Range"] = f"bytes {span[1]}-{span[2]}/{len(body)}"
            body = body[int(span[1]) : int(span[2]) + 1]
        self.send(206 if span else 200, body, headers)

    def send(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
