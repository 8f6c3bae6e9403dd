"""An S3-compatible server: SeaweedFS where scripts/setup could install it, and moto elsewhere."""

import hashlib
import hmac
import http.client
import json
import os
import time
from pathlib import Path

from sandbox import commands, ports
from sandbox.server import Server, make_directory, write

_WEED = commands.CACHE / "seaweedfs/bin/weed"
_MOTO = commands.CACHE / "moto/bin/moto_server"


class S3(Server):
    """moto checks no signature and keeps nothing across a restart."""

    bucket = "sandbox"
    region = "us-east-1"

    def __init__(self, directory: str | os.PathLike[str], *, server: str | None = None) -> None:
        self.server = server or ("seaweedfs" if _WEED.exists() else "moto")
        super().__init__(directory, server=self.server)
        self.port = self._port("s3")
        self.endpoint = f"http://{ports.HOST}:{self.port}"
        self.access_key = self._secret("access-key")
        self.secret_key = self._secret("secret-key")

    def stop(self) -> None:
        super().stop()
        # SeaweedFS has no setting for where these sockets go, and leaves them behind.
        for path in self.dir.glob("*.grpc.port"):
            part = path.name.partition(".")[0]
            Path(f"/tmp/seaweedfs-{part}-grpc-{path.read_text()}.sock").unlink(missing_ok=True)

    def _start(self) -> None:
        if self.server == "seaweedfs":
            self._launch_seaweedfs()
        else:
            argv = (_MOTO, "--host", ports.HOST, "--port", str(self.port))
            self.daemons.launch("s3", *argv, env={"AWS_EC2_METADATA_DISABLED": "true"})
        self.daemons.wait(self._stores_objects, "s3")

    def _launch_seaweedfs(self) -> None:
        identity = {
            "name": "sandbox",
            "credentials": [{"accessKey": self.access_key, "secretKey": self.secret_key}],
            "actions": ["Admin", "Read", "Write", "List", "Tagging"],
        }
        config = write(self.dir / "s3.json", json.dumps({"identities": [identity]}), 0o600)
        listeners = [
            f"-{part}.port{kind}={self._port(part + kind)}"
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        ]
        self.daemons.launch(
            "s3",
            _WEED,
            *("-logtostderr", "server", "-filer", "-s3", *listeners),
            f"-ip={ports.HOST}",
            f"-ip.bind={ports.HOST}",
            f"-dir={make_directory(self.dir / 'data')}",
            f"-s3.config={config}",
            "-s3.port.iceberg=0",
            "-s3.localSocket=s3.sock",
            "-filer.localSocket=filer.sock",
            "-master.telemetry=false",
            "-master.electionTimeout=1s",
            "-master.volumeSizeLimitMB=1024",
            "-volume.max=100",
            "-volume.minFreeSpace=100MiB",
            "-volume.preStopSeconds=0",
            env={"HOME": str(self.dir)},
            grace=3,
        )

    def _stores_objects(self) -> bool:
        """The port opens before the storage behind it is ready, so try a real write."""
        probe = f"/{self.bucket}/.ready"
        try:
            return (
                self._request("PUT", f"/{self.bucket}") in {200, 409}
                and self._request("PUT", probe, b"x" * 4096) == http.HTTPStatus.OK
                and self._request("DELETE", probe) == http.HTTPStatus.NO_CONTENT
            )
        except (OSError, http.client.HTTPException):
            return False

    def _request(self, method: str, path: str, body: bytes = b"") -> int:
        """Send a request with an AWS version 4 signature, and return its status."""
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        scope = f"{now[:8]}/{self.region}/s3/aws4_request"
        digest = hashlib.sha256(body).hexdigest()
        host = f"{ports.HOST}:{self.port}"
        headers = {"host": host, "x-amz-content-sha256": digest, "x-amz-date": now}
        names = ";".join(headers)
        lines = [method, path, "", *(f"{k}:{v}" for k, v in headers.items()), "", names, digest]
        request_digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()
        signature = f"AWS4{self.secret_key}".encode()
        for part in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{request_digest}"):
            signature = hmac.digest(signature, part.encode(), "sha256")
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={self.access_key}/{scope}, "
            f"SignedHeaders={names}, Signature={signature.hex()}"
        )
        connection = http.client.HTTPConnection(host, timeout=20)
        try:
            connection.request(method, path, body, headers)
            with connection.getresponse() as response:
                return response.status
        finally:
            connection.close()
