"""Servers on loopback: S3 (MinIO, or moto where it is absent) and plain HTTP."""

import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import urllib.request
import uuid
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

USER, PASSWORD = "lookalike", "lookalike-test"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def s3_server(folder):
    """Run an S3 server that keeps its data in `folder`, and yield the variables that lead to it."""
    port = free_port()
    if minio := os.environ.get("TEST_MINIO") or shutil.which("minio"):
        command = [minio, "server", str(folder), "--address", f"127.0.0.1:{port}", "--quiet"]
        command += ["--certs-dir", f"{folder}-certs"]
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    offline = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
    variables = os.environ | offline | {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD}
    server = subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        _wait_for(f"http://127.0.0.1:{port}/{'minio/health/cluster' if minio else ''}", server)
        yield {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": USER,
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
    finally:
        server.kill()
        server.wait()


def _wait_for(url, server):
    deadline = time.monotonic() + 120
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while server.poll() is None and time.monotonic() < deadline:
        try:
            return direct.open(url, timeout=5).close()
        except OSError:
            time.sleep(0.1)
    raise RuntimeError(f"{server.args[0]} didn't start")


@pytest.fixture(scope="session")
def s3_variables(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as variables:
        yield variables


@pytest.fixture(scope="session")
def s3_client(s3_variables):
    """A boto client for the test server: another writer than the code under test."""
    import boto3

    keys = {"aws_access_key_id": USER, "aws_secret_access_key": PASSWORD}
    return boto3.client("s3", endpoint_url=s3_variables["AWS_ENDPOINT_URL"], region_name="us-east-1", **keys)


@pytest.fixture
def s3(s3_variables, s3_client, monkeypatch):
    """A fresh `s3://bucket`, with the AWS variables set."""
    for name, value in s3_variables.items():
        monkeypatch.setenv(name, value)
    bucket = f"test-{uuid.uuid4().hex[:12]}"
    s3_client.create_bucket(Bucket=bucket)
    return f"s3://{bucket}"


@pytest.fixture(params=["folder", "s3"])
def root(request, tmp_path_factory):
    """A fresh location: a local folder, then a bucket."""
    return request.getfixturevalue("s3") if request.param == "s3" else str(tmp_path_factory.mktemp("root"))


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


@pytest.fixture
def serve():
    """`serve(folder)`, or `serve(handler=...)`, starts a web server and returns its base URL."""
    servers = []

    def start(folder=None, handler=QuietHandler):
        server = _Server(("127.0.0.1", 0), partial(handler, directory=str(folder)) if folder else handler)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        servers.append(server)
        return f"http://127.0.0.1:{server.server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
