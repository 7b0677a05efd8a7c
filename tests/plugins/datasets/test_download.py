import hashlib
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import version
from types import SimpleNamespace

import pytest
import urllib3

from amcbench import InputError, cache_dir
from amcbench_radioml import transfer
from amcbench_radioml.locate import locate_release
from amcbench_radioml.releases import RML10A, RML2018, DownloadSource

CONTENT = pickle.dumps(bytes(1 << 20))
CHECKSUM = f"sha256:{hashlib.sha256(CONTENT).hexdigest()}"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested_paths.append(self.path)
        self.server.request_headers.append(self.headers)
        body = {"/altered": CONTENT + b"!", "/page": b"<html>Log in</html>"}.get(self.path, CONTENT)
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        status = 404 if self.path == "/absent" else status
        if status == 200 and self.headers["Range"] and self.headers["If-Range"] == self.server.etag:
            status, body = 206, body[int(self.headers["Range"][len("bytes=") : -1]) :]
        body = body if status < 400 else b""
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", self.server.etag)
        self.send_header("Retry-After", "7")
        self.end_headers()
        body_limit = self.server.body_limits.pop(0) if self.server.body_limits else None
        self.wfile.write(body[: 1000 if self.path == "/cut" else body_limit])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def delays(monkeypatch):
    """Record the delays between attempts, without waiting."""
    seconds = []
    for module in transfer, urllib3.util.retry:
        monkeypatch.setattr(module, "time", SimpleNamespace(sleep=seconds.append))
    return seconds


@pytest.fixture
def server(tmp_path, monkeypatch, delays):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("AMCBENCH_OFFLINE")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requested_paths, server.request_headers = [], []
        server.statuses, server.body_limits, server.etag = [], [], '"1"'
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def make_local_release(server, *routes, checksum=CHECKSUM):
    """Return RML10A with every source replaced by a route of the loopback server."""
    urls = [f"http://127.0.0.1:{server.server_port}/{route}" for route in routes]
    sources = tuple(DownloadSource(url, RML10A.files[0], "1 MB", checksum) for url in urls)
    return replace(RML10A, sources=sources)


def list_downloads():
    return [file.name for file in (cache_dir() / "downloads").glob("*") if file.suffix != ".lock"]


def test_download_runs_once_and_prints_license_and_plain_progress(server, capsys):
    release = make_local_release(server, "good")
    with ThreadPoolExecutor(3) as executor:
        (path,) = set(executor.map(locate_release, [release] * 3, [None] * 3))
    assert path.read_bytes() == CONTENT
    assert locate_release(release, None) == path
    assert server.requested_paths == ["/good"]
    stdout, stderr = capsys.readouterr()
    assert stdout == "" and "CC BY-NC-SA 4.0" in stderr and "100% of 1 MB" in stderr
    assert "\x1b" not in stderr and "\r" not in stderr


def test_download_tries_next_source_and_removes_partial_file(server):
    (cache_dir() / "downloads").mkdir()
    (cache_dir() / "downloads" / f".{RML10A.files[0]}.part").write_bytes(b"half")
    assert (
        locate_release(make_local_release(server, "absent", "altered", "good"), None).read_bytes()
        == CONTENT
    )
    assert list_downloads() == [RML10A.files[0]]


@pytest.mark.parametrize(
    ("route", "checksum", "cause"),
    [
        ("absent", None, "HTTP 404"),
        ("cut", None, "broke off"),
        ("page", None, "not a pickle or an archive"),
        ("altered", CHECKSUM, "wrong checksum"),
    ],
)
def test_download_failure_leaves_no_dataset_and_gives_instructions(server, route, checksum, cause):
    with pytest.raises(InputError, match=rf"(?s){cause}.*deepsig\.ai.*downloads.*synth10a"):
        locate_release(make_local_release(server, route, checksum=checksum), None)
    assert all(name.endswith((".part", ".validator")) for name in list_downloads())
    assert route in ("absent", "cut") or list_downloads() == []


def test_download_identifies_amcbench_and_obeys_retry_after(server, delays):
    server.statuses = [429, 503]
    assert locate_release(make_local_release(server, "good"), None).read_bytes() == CONTENT
    assert delays == [7, 7]
    user_agents = [headers["User-Agent"] for headers in server.request_headers]
    assert user_agents == [f"amcbench/{version('amcbench')}"] * 3


def test_download_resumes_an_interrupted_transfer(server):
    server.body_limits = [1 << 19, 1 << 18]
    assert locate_release(make_local_release(server, "good"), None).read_bytes() == CONTENT
    ranges = [headers["Range"] for headers in server.request_headers]
    assert ranges == [None, "bytes=524288-", "bytes=786432-"]
    assert list_downloads() == [RML10A.files[0]]


@pytest.mark.parametrize(("etag", "statuses"), [('"1"', []), ('"2"', []), ('"1"', [416])])
def test_download_resumes_in_a_later_command_or_restarts(server, delays, etag, statuses):
    release = make_local_release(server, "good", checksum=None)
    server.body_limits = [1 << 19] + [0] * transfer.MAX_RETRIES
    with pytest.raises(InputError, match="the same command resumes"):
        locate_release(release, None)
    assert delays == [1, 2, 4, 8, 16]
    server.etag, server.statuses, server.request_headers = etag, statuses, []
    assert locate_release(release, None).read_bytes() == CONTENT
    assert server.request_headers[0]["Range"] == "bytes=524288-"


def test_download_sends_no_request_when_offline(server, monkeypatch):
    monkeypatch.setenv("AMCBENCH_OFFLINE", "1")
    with pytest.raises(InputError, match=r"(?s)AMCBENCH_OFFLINE.*10a_dict\.pkl.*--data.*synth10a"):
        locate_release(make_local_release(server, "good"), None)
    assert server.requested_paths == []


def test_download_of_rml2018_is_not_automatic(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"(?s)does not download.*21 GB"):
        locate_release(RML2018, None)
