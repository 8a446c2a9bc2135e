"""A bucket that drops connections, and runs that race for its lock. Its servers are on 127.0.0.1."""

import hashlib
import http.server
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace

import pytest

from benchmarks.bucket import counting_server
from search_spaces.errors import BadInput
from storage.fs import paths
from storage.fs.checksums import checksum_of
from storage.fs.lock import LOCK_FILE, Lease, hold_lock, lock_holder
from storage.fs.paths import StoragePath
from storage.fs.records import write_record
from tests.servers import serving

LARGE = bytes(range(256)) * (51 << 12)


@pytest.fixture
def endpoint(monkeypatch):
    """Point S3's clients at another server for one test."""
    import s3fs

    def forget_clients():
        paths._filesystem.cache_clear()
        s3fs.S3FileSystem.clear_instance_cache()

    forget_clients()
    yield lambda url: monkeypatch.setenv("AWS_ENDPOINT_URL", url)
    forget_clients()


def test_a_large_read_that_breaks_off_is_tried_again(endpoint):
    reads = []

    class Dropping(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self, data=LARGE):
            self.send_response(200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()

        def do_GET(self):
            first, _, last = self.headers.get("Range", f"=0-{len(LARGE)}").partition("=")[2].partition("-")
            data = LARGE[int(first) : int(last) + 1]
            reads.append(self.path)
            self.do_HEAD(data)
            self.wfile.write(data[:1000] if len(reads) == 1 else data)

    with serving(Dropping) as url:
        endpoint(url)
        assert StoragePath("s3://birds/shard.pack").read() == LARGE
    assert len(reads) == 2


def test_more_than_ten_requests_are_under_way_at_once(endpoint):
    together = threading.Barrier(paths.REMOTE_THREADS)

    class Waiting(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(threading.BrokenBarrierError):
                together.wait(30)
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with serving(Waiting) as url, ThreadPoolExecutor(together.parties) as pool:
        endpoint(url)
        StoragePath("s3://birds").fs.connect()
        list(pool.map(StoragePath.read, [StoragePath(f"s3://birds/{n}") for n in range(together.parties)]))
    assert not together.broken


@pytest.mark.ray
@pytest.mark.parametrize("found", ["nothing", "dead lease", "dead lease and dead takeover"])
@pytest.mark.parametrize("store", ["bucket", "disk"])
def test_of_runs_that_all_find_a_workspace_free_one_gets_it(s3, tmp_path, monkeypatch, store, found):
    workspace = StoragePath(str(tmp_path) if store == "disk" else f"s3://locks/{tmp_path.name}")
    with suppress(FileExistsError):
        StoragePath("s3://locks").fs.mkdir("locks")
    dead = replace(Lease.for_this_process(), machine="another", renewed=0.0)
    for name in [LOCK_FILE, f"{LOCK_FILE}.takeover"][: found.count("dead")]:
        write_record(workspace / name, dead)
    create, write = StoragePath.create, StoragePath.write
    delays = iter([0.1, 0.3, 2.0])

    def late(function):
        """All three have looked by the time that the first writes, and the last is very slow."""
        return lambda *arguments: time.sleep(next(delays, 0)) or function(*arguments)

    monkeypatch.setattr(StoragePath, "create", late(create))
    monkeypatch.setattr(StoragePath, "write", late(write) if store == "bucket" else write)
    with ExitStack() as held, ThreadPoolExecutor(3) as pool:
        attempts = [pool.submit(held.enter_context, hold_lock(workspace)) for _ in range(3)]
        errors = [type(attempt.exception()) for attempt in attempts]
        assert errors.count(BadInput) == 2
        assert lock_holder(workspace)
    assert [name for name in workspace.names() if not name.startswith(".")] == []


@pytest.fixture
def counted(endpoint):
    """A new bucket, and the requests that have been made to it."""
    with counting_server() as (variables, requests):
        endpoint(variables["AWS_ENDPOINT_URL"])
        yield StoragePath("s3://bench/trials"), requests


def test_a_listed_folder_answers_as_the_bucket_does_with_one_request(counted):
    folder, requests = counted
    for name in ("a/result.json", "a/model/config.json", "ab/spec.json"):
        (folder / name).write(name.encode())

    def look():
        return (
            sorted(folder.names()),
            sorted((folder / "a").names()),
            [(folder / name).exists() for name in ("a", "a/model", "a/spec.json", "a/result", "b")],
            (folder / "a/result.json").read(),
        )

    with folder.listed():
        assert look() == (
            ["a", "ab"],
            ["model", "result.json"],
            [True, True, False, False, False],
            b"a/result.json",
        )
    requests.clear()
    with folder.listed():
        listed = look()
    assert len(requests) == 1
    assert listed == look()

    (folder / "a/result.json").write(b"by another run")
    with folder.listed():
        (folder / "a/spec.json").write(b"new")
        (folder / "ab").remove()
        listed = look()
    assert listed == look()
    assert listed[-1] == b"by another run"


def test_a_large_file_is_downloaded_for_its_checksum_only_after_it_has_changed(counted):
    folder, requests = counted
    file = folder / "a/model.safetensors"
    for data in (LARGE, LARGE[::-1]):
        file.write(data)
        for is_downloaded in (True, False):
            requests.clear()
            with folder.listed():
                assert checksum_of(file) == hashlib.sha256(data).hexdigest()
            assert any("GET /bench/trials/a/model" in each for each in requests) == is_downloaded
