"""Images made for tests, and a site on loopback that serves them."""

import base64
import contextlib
import http.server
import io
import threading

import numpy as np
from PIL import Image


def photo(width=96, height=64, seed=0):
    """Smooth, and unlike itself under any turn or flip."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def image_part(url, **more):
    return {"type": "image_url", "image_url": {"url": url, **more}}


def text_part(text):
    return {"type": "text", "text": text}


@contextlib.contextmanager
def image_site(content):
    """Yields its port, and the host and path of each request.

    `/to/URL` redirects, `/loop` does so for ever, `/endless` never ends, `/huge` claims a gigabyte, `/silent` does not
    answer, and `/missing` is a 404. Any other path gives the content.
    """
    asked, closing = [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.headers["Host"].partition(":")[0], self.path))
            if self.path == "/silent":
                return closing.wait()
            redirects = self.path.startswith(("/to/", "/loop"))
            self.send_response(302 if redirects else 404 if self.path == "/missing" else 200)
            if redirects:
                self.send_header("Location", self.path.removeprefix("/to/"))
            if self.path == "/huge":
                self.send_header("Content-Length", str(1 << 30))
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(content)
                while self.path == "/endless":
                    self.wfile.write(content)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server.server_port, asked
        finally:
            closing.set()
            server.shutdown()
