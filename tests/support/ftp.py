"""FTP and SFTP servers on loopback. Each serves a folder, and gives its URL and storage options."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time

import pytest

from tests.support.s3 import START_SECONDS, free_ports

USER, PASSWORD = "tests", "dummy-password"


@contextlib.contextmanager
def serve_ftp(folder):
    (port,) = free_ports(1)
    pytest.importorskip("pyftpdlib")
    command = [
        sys.executable,
        "-m",
        "pyftpdlib",
        "-i127.0.0.1",
        f"-p{port}",
        f"-d{folder}",
        f"-u{USER}",
        f"-P{PASSWORD}",
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + START_SECONDS
            while True:
                with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                assert server.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.05)
            yield f"ftp://{USER}:{PASSWORD}@127.0.0.1:{port}", {}
        finally:
            server.kill()


@contextlib.contextmanager
def serve_sftp(folder):
    paramiko = pytest.importorskip("paramiko")
    attributes, key, transports = paramiko.SFTPAttributes.from_stat, paramiko.ECDSAKey.generate(), []

    def with_status(method):
        def call(self, path, *_):
            try:
                return method(f"{folder}/{path}")
            except OSError as error:
                return paramiko.SFTPServer.convert_errno(error.errno)

        return call

    def open_file(path):
        handle = paramiko.SFTPHandle()
        handle.readfile = open(path, "rb")  # noqa: SIM115 - The handle closes it.
        return handle

    class Login(paramiko.ServerInterface):
        def check_auth_password(self, *login):
            return paramiko.AUTH_SUCCESSFUL if login == (USER, PASSWORD) else paramiko.AUTH_FAILED

        def check_channel_request(self, *_):
            return paramiko.OPEN_SUCCEEDED

    class Files(paramiko.SFTPServerInterface):
        list_folder = with_status(lambda at: [attributes(os.lstat(f"{at}/{name}"), name) for name in os.listdir(at)])
        stat = with_status(lambda path: attributes(os.stat(path)))
        open = with_status(open_file)

    def accept(listener):
        with contextlib.suppress(OSError):
            while True:
                transports.append(transport := paramiko.Transport(listener.accept()[0]))
                transport.add_server_key(key)
                transport.set_subsystem_handler("sftp", paramiko.SFTPServer, Files)
                transport.start_server(threading.Event(), Login())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, args=(listener,), daemon=True).start()
        try:
            url = f"sftp://{USER}:{PASSWORD}@127.0.0.1:{listener.getsockname()[1]}"
            yield url, {"allow_agent": False, "look_for_keys": False}
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            for transport in transports:
                transport.close()
