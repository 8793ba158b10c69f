"""A web server on this machine for one file, with range requests and a connection that can drop."""

import multiprocessing
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@contextmanager
def serving(path):
    """Yield `url`, `sent` (bytes so far) and `limit` (bytes after which connections drop).

    Read and set the last two through `.value`. The server has a process of its own, since GDAL
    holds the interpreter's lock during some requests.
    """
    context = multiprocessing.get_context("fork")
    sent, limit = context.Value("q", 0), context.Value("q", 1 << 60)

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            if self.path.partition("?")[0] != f"/{path.name}":
                self.send_error(404)
                return b""
            data, wanted = path.read_bytes(), self.headers["Range"]
            self.send_response(206 if wanted else 200)
            if wanted:
                first, last = map(int, wanted.removeprefix("bytes=").split("-"))
                last = min(last, len(data) - 1)
                self.send_header("Content-Range", f"bytes {first}-{last}/{len(data)}")
                data = data[first : last + 1]
            self.send_header("Accept-Ranges", "bytes")
            self.send_header("ETag", str(path.stat().st_mtime_ns))
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return data

        def do_GET(self):
            data = self.do_HEAD()[: max(0, limit.value - sent.value)]
            with sent.get_lock():
                sent.value += len(data)
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}/{path.name}"
        process = context.Process(target=server.serve_forever, daemon=True)
        process.start()
    try:
        yield SimpleNamespace(url=url, sent=sent, limit=limit)
    finally:
        process.kill()
        process.join()
