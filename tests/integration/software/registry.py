"""A small image made of this machine's programs, and a registry on loopback that serves it."""

import gzip
import hashlib
import io
import json
import platform
import re
import shutil
import subprocess
import tarfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MANIFEST = "application/vnd.oci.image.manifest.v1+json"


def layer():
    programs = {f"bin/{name}": shutil.which(name) for name in ("cat", "sed", "sleep")}
    programs["bin/sh"] = shutil.which("dash")
    linked = subprocess.check_output(["ldd", *programs.values()], text=True)
    libraries = {path[1:]: path for path in re.findall(r"(/\S+) \(0x", linked)}
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", dereference=True) as tar:
        for name, path in (programs | libraries).items():
            tar.add(path, name)
    return packed.getvalue()


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


@contextmanager
def serve():
    """Yields the server. It has the image `tiny:1`, and counts in `pulls` how often its layer was read."""
    plain = layer()
    zipped = gzip.compress(plain, 1)
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": {"Env": ["PATH=/bin", "WHERE=image", "LEVEL=image"]},
        "rootfs": {"type": "layers", "diff_ids": [digest(plain)]},
    }
    config = json.dumps(config).encode()

    def described(kind, data):
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest(data), "size": len(data)}

    parts = {
        "config": described("config.v1+json", config),
        "layers": [described("layer.v1.tar+gzip", zipped)],
    }
    manifest = json.dumps({"schemaVersion": 2, "mediaType": MANIFEST, **parts}).encode()
    pages = {f"/v2/tiny/blobs/{digest(blob)}": blob for blob in (config, zipped)}
    pages |= {
        "/v2/": b"{}",
        "/v2/tiny/manifests/1": manifest,
        f"/v2/tiny/manifests/{digest(manifest)}": manifest,
    }

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = pages.get(
                self.path, b'{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "no such tag"}]}'
            )
            self.send_response(200 if self.path in pages else 404)
            self.send_header("Content-Type", MANIFEST if body is manifest else "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Docker-Content-Digest", digest(body))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(body := self.do_HEAD())
            server.pulls += body is zipped

        def log_message(self, *_):
            pass

        def handle(self):
            # Clients try TLS first, and would wait for an answer to that.
            if self.rfile.peek(1)[:1] != b"\x16":
                super().handle()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.pulls, server.address = 0, f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
