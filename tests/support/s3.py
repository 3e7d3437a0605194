"""S3 servers on loopback, and a proxy in front of one that counts and breaks what passes."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from tests.support.web import LoopbackServer

KEY, SECRET = "dummy-access-key", "dummy-secret-key"
START_SECONDS = 120


def options(port):
    return {
        "key": KEY,
        "secret": SECRET,
        "endpoint_url": f"http://127.0.0.1:{port}",
        "client_kwargs": {"region_name": "us-east-1"},
        "config_kwargs": {"retries": {"max_attempts": 0}},
    }


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def moto_command(folder, port):
    return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]


def seaweedfs_command(folder, port):
    weed = shutil.which("weed", path=f"{Path(__file__).parents[2] / '.tools/bin'}{os.pathsep}{os.environ['PATH']}")
    if weed is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("SeaweedFS is not installed; see .ci/run")
    identity = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")] + [
        "s3.port.grpc"
    ]
    ports = [f"-{name}={free}" for name, free in zip(names, free_ports(len(names)), strict=True)]
    settings = "-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=64"
    settings += " -s3 -s3.ip.bind=127.0.0.1 -s3.port.iceberg=0"
    return [
        weed,
        "server",
        f"-dir={folder}",
        f"-s3.config={folder}/s3.json",
        f"-s3.port={port}",
        *settings.split(),
        *ports,
    ]


@contextlib.contextmanager
def serve(command_for, folder):
    """The port of a running server that has a bucket called `data`, and a client of it."""
    import boto3
    import botocore.config
    import botocore.exceptions

    (port,) = free_ports(1)
    client = boto3.client(
        "s3",
        endpoint_url=f"http://127.0.0.1:{port}",
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        region_name="us-east-1",
        config=botocore.config.Config(retries={"max_attempts": 0}),
    )
    command, log = command_for(folder, port), folder / "log"
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output, cwd=folder) as server:
        try:
            deadline = time.monotonic() + START_SECONDS
            while True:
                with contextlib.suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
                    if not client.list_buckets().get("Buckets"):
                        client.create_bucket(Bucket="data")
                    client.put_object(Bucket="data", Key="ready", Body=b"ready")
                    break
                assert server.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            yield port, client
        finally:
            client.close()
            server.kill()


class Proxy(LoopbackServer):
    """Forwards to `target`. It cuts off the next `drops` bodies of files half way."""

    def __init__(self, target):
        super().__init__(_Forward)
        self.target, self.drops, self.file_bytes, self.lock = target, 0, 0, threading.Lock()


class _Forward(BaseHTTPRequestHandler):
    def do_GET(self):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.target)) as upstream:
            upstream.request(self.command, self.path, headers=dict(self.headers))
            response = upstream.getresponse()
            body = response.read()
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            if name.lower() not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Connection", "close")
        self.end_headers()
        if body and "?" not in self.path:
            with self.server.lock:
                self.server.file_bytes += len(body)
                if self.server.drops:
                    self.server.drops, body = self.server.drops - 1, body[: len(body) // 2]
        self.wfile.write(body)

    do_HEAD = do_GET
