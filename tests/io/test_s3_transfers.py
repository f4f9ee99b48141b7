"""Transfers of several parts, when something happens part way."""

import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lookalike.io import generic, storage
from lookalike.io.retry import SpentError

LARGE = 2 * generic.PART_BYTES + 1


@pytest.fixture
def large(tmp_path):
    (tmp_path / "large").write_bytes(os.urandom(LARGE))
    return tmp_path / "large"


def before_request(proxy, monkeypatch, text, number, act):
    """Call `act` before the proxy passes on the `number`th request that has `text` in it."""
    note, lock, seen = proxy._note, threading.Lock(), []

    def noting(request, mute):
        note(request, mute)
        with lock:
            if text in request:
                seen.append(request)
                if len(seen) == number:
                    act()

    monkeypatch.setattr(proxy, "_note", noting)


def unfinished_uploads(client, s3):
    return client.list_multipart_uploads(Bucket=s3[5:]).get("Uploads", [])


def test_a_file_replaced_during_its_download_is_never_a_mixture(
    s3, s3_client, s3_proxy, patient, monkeypatch, tmp_path
):
    def put(data):
        s3_client.put_object(Bucket=s3[5:], Key="table", Body=data)

    old, new = b"o" * LARGE, b"n" * (LARGE + 5)
    put(old)
    before_request(s3_proxy, monkeypatch, "GET ", 3, lambda: put(new))
    is_new = storage.local_copy(f"{s3}/table", tmp_path).read_bytes() == new
    assert is_new


def test_an_outage_costs_an_upload_only_its_broken_parts(s3, s3_client, s3_proxy, patient, large):
    s3_proxy.cut(1, at="partNumber=2")
    storage.upload(large, f"{s3}/a")
    assert s3_proxy.outages == 1 and sum(request.endswith("?uploads") for request in s3_proxy.requests) == 1
    assert not unfinished_uploads(s3_client, s3)
    is_whole = storage.read_bytes(f"{s3}/a") == large.read_bytes()
    assert is_whole


def test_ctrl_c_calls_an_upload_off_and_leaves_no_parts_to_pay_for(s3, s3_client, s3_proxy, monkeypatch, large):
    main = threading.get_ident()
    before_request(s3_proxy, monkeypatch, "partNumber", 3, lambda: signal.pthread_kill(main, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        storage.upload(large, f"{s3}/a")
    assert not unfinished_uploads(s3_client, s3) and not storage.exists(f"{s3}/a")


def test_a_server_that_stops_taking_a_file_is_not_waited_for_for_ever(s3, monkeypatch):
    def frozen():
        with listener:
            while not done.is_set():
                connection = listener.accept()[0]
                connection.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
                held.append(connection)

    listener, held, done = socket.create_server(("127.0.0.1", 0)), [], threading.Event()
    address = listener.getsockname()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{address[1]}")
    monkeypatch.setattr(generic, "_SLOWEST_BYTES_PER_S", 10**9)
    monkeypatch.setattr(generic, "_ANSWER_S", 0.2)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(frozen)
        try:
            with pytest.raises(SpentError, match="timed out"):
                storage.write_bytes(f"{s3}/a", bytes(2 * generic.PART_BYTES))
        finally:
            done.set()
            socket.create_connection(address).close()
    for connection in held:
        connection.close()


def test_a_key_is_never_taken_for_a_version_of_another(s3, s3_client, tmp_path):
    storage.write_bytes(f"{s3}/a", b"one")
    with pytest.raises(FileNotFoundError):
        storage.local_copy(f"{s3}/a?versionId=1", tmp_path)
    storage.write_bytes(f"{s3}/a?versionId=1", b"other")
    assert [entry.name for entry in storage.list_files(s3)] == ["a", "a?versionId=1"]
    storage.delete(f"{s3}/a?versionId=1")
    assert storage.read_bytes(f"{s3}/a") == b"one"


def test_a_forked_child_leaves_its_parents_connections_alone_when_it_ends(s3):
    program = f"""
import os, s3fs
from lookalike.io import storage
parent, close = os.getpid(), s3fs.S3FileSystem.close_session
s3fs.S3FileSystem.close_session = staticmethod(lambda *given: (print(os.getpid() == parent), close(*given)))
storage.exists("{s3}/a")
if os.fork():
    os.wait()
"""
    command = [sys.executable, "-W", "ignore::DeprecationWarning:__main__", "-c", program]  # Of forking with threads.
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "True\n", "")
