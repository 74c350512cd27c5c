"""Mirrors, good and bad, on a loopback server."""

import gzip
import hashlib
import pickle
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from mnistlab.data.catalog import BUILTINS
from mnistlab.data.download.mirrors import read_mirrors
from mnistlab.errors import InputError, MnistlabError
from mnistlab.files import shipped
from tests.data.samples import digits, idx_files, tar_bytes, write_idx, write_npz


class Handler(BaseHTTPRequestHandler):
    """Serves /BEHAVIOUR/FILE."""

    def do_GET(self):
        behaviour, name = self.path.split("?")[0].split("/")[-2:]
        self.server.requests.append((behaviour, self.headers["Range"]))
        with suppress(ConnectionError):
            self.serve(behaviour, self.server.files.get(name, b""))

    def serve(self, behaviour, body):
        start = int((self.headers["Range"] or "bytes=0-")[6:-1])
        match behaviour:
            case "403" | "404" | "503":
                self.reply(b"", status=int(behaviour))
            case "flaky" if len(self.server.requests) == 1:
                self.reply(b"", status=503)
            case "html":
                self.reply(b"\n<!DOCTYPE html><title>Sign in</title>")
            case "encoded":
                self.reply(gzip.compress(body), headers={"Content-Encoding": "gzip"})
            case "labelled":
                self.reply(body, headers={"Content-Encoding": "gzip"})
            case "resumable":
                self.reply(body[start:], status=206 if start else 200, send=len(body) // 3 + 1)
            case "truncated":
                self.reply(body, send=len(body) // 2)
            case "halved":
                self.reply(body[: len(body) // 2])
            case "silent":
                self.server.closing.wait()
            case "stalled":
                self.reply(body, send=0)
                self.server.closing.wait()
            case "astray":
                self.reply(b"", status=302, headers={"Location": "unheard-of:mnist.npz"})
            case "endless" | "trickle" | "moved" | "busy":
                self.send_response({"moved": 302, "busy": 503}.get(behaviour, 200))
                self.send_header("Location", self.path.replace(behaviour, "good"))
                self.end_headers()
                while not self.server.closing.wait(0.02 * (behaviour != "endless")):
                    self.wfile.write(bytes(1 << 20 if behaviour == "endless" else 1))
            case _:
                self.reply(body)

    def reply(self, body, status=200, headers=(), send=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:send])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.closing = {}, [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture
def mirrors(tmp_path, monkeypatch):
    def use(*lines):
        (tmp_path / "mirrors.txt").write_text("\n".join(lines))
        monkeypatch.setenv("MNISTLAB_MIRRORS", str(tmp_path / "mirrors.txt"))

    return use


@pytest.fixture
def digest(tmp_path, server, load, monkeypatch):
    """Pin `mnist` to a few digits, and serve those."""
    archive = write_npz(tmp_path / "mnist.npz", digits())
    wrong = write_npz(tmp_path / "wrong.npz", digits(train=3))
    server.files = idx_files(digits()) | {file.name: file.read_bytes() for file in (archive, wrong)}
    digest = load(archive).digest
    monkeypatch.setitem(BUILTINS, "mnist", replace(BUILTINS["mnist"], digest=digest, download_mib=4))
    return digest


@pytest.mark.parametrize("behaviour", ["good", "flaky", "encoded", "labelled", "resumable", "moved"])
@pytest.mark.parametrize("mirror", ["npz {}/mnist.npz", "idx {}/", "idx {}?token=1"])
def test_every_format_and_transfer_gives_one_dataset(server, mirrors, digest, load, behaviour, mirror):
    mirrors("mnist " + mirror.format(f"{server.url}/{behaviour}"))
    assert load("mnist").digest == digest
    assert any(resumed for _, resumed in server.requests) == (behaviour == "resumable")


@pytest.mark.parametrize(
    ("mirror", "cause"),
    [
        ("npz {}/403/mnist.npz", "HTTP 403 Forbidden"),
        ("idx {}/404/", "train-images-idx3-ubyte.gz: HTTP 404"),
        ("npz {}/503/mnist.npz", "HTTP 503"),
        ("npz {}/busy/mnist.npz", "HTTP 503"),
        ("npz {}/astray/mnist.npz", "a redirect or the proxy is not HTTP"),
        ("npz {}/html/mnist.npz", "  mnist.npz is an HTML page"),
        ("idx {}/html/", "-ubyte.gz is an HTML page"),
        ("npz {}/truncated/mnist.npz", "was cut short"),
        ("idx {}/halved/", "damaged or cut short"),
        ("npz {}/silent/mnist.npz", "no answer in 0.3 s"),
        ("npz {}/stalled/mnist.npz", "stalled"),
        ("npz {}/trickle/mnist.npz", "bytes a second"),
        ("npz {}/endless/mnist.npz", "larger than 4 MiB"),
        ("npz {}/good/wrong.npz", "is not mnist: its digest is"),
    ],
)
def test_a_bad_mirror_is_explained(server, mirrors, digest, load, monkeypatch, mirror, cause):
    if any(slow in mirror for slow in ("silent", "stalled", "trickle")):
        monkeypatch.setattr("mnistlab.data.download.transfer.TIMEOUT_S", 0.3)
    mirrors("mnist " + mirror.format(server.url))
    with pytest.raises(MnistlabError, match=cause):
        load("mnist")


def test_mirrors_are_tried_in_order_and_only_once_cached(server, mirrors, digest, load, own_cache):
    mirrors(
        *(f"mnist npz {server.url}/{behaviour}/mnist.npz" for behaviour in ("404", "html", "good", "403"))
    )
    assert load("mnist").digest == load("mnist", reread=True).digest == digest
    assert [behaviour for behaviour, _ in server.requests] == ["404", "html", "good"]
    assert not list(own_cache.glob("*download*"))


def test_one_message_lists_every_mirror_without_its_secrets(cli, server, mirrors):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        mirrors(
            f"mnist npz http://me:secret@127.0.0.1:{unheard.getsockname()[1]}/mnist.npz",
            f"mnist idx {server.url}/404/?token=secret",
        )
        message = cli("data", "fetch", "mnist", status=3).stderr
    for expected in ("any of 2 mirrors", "connection refused", "HTTP 404", "mnist-mini"):
        assert expected in message
    assert "secret" not in message


def test_file_urls_and_proxies(tmp_path, server, mirrors, digest, load, monkeypatch):
    mirrors(f"mnist idx {write_idx(tmp_path / 'my files', digits()).as_uri()}")
    assert load("mnist").digest == digest

    monkeypatch.setenv("MNISTLAB_CACHE", str(tmp_path / "second"))
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", server.url)
    with socket.socket() as unheard:  # only the proxy can answer for this port
        unheard.bind(("127.0.0.1", 0))
        mirrors(f"mnist npz http://127.0.0.1:{unheard.getsockname()[1]}/good/mnist.npz")
        assert load("mnist").digest == digest


def test_a_good_copy_in_the_temporary_folder_is_adopted_and_a_bad_one_left(digest, load, own_cache):
    (own_cache.parent / "mnist.npz").write_bytes(b"not an archive")
    files = [path for path in write_idx(own_cache.parent, digits()).iterdir() if path.is_file()]
    before = [path.read_bytes() for path in files]
    assert load("mnist").digest == digest
    assert [path.read_bytes() for path in files] == before


def test_simultaneous_first_uses_download_once(server, mirrors, digest, load):
    mirrors(f"mnist npz {server.url}/good/mnist.npz")
    with ThreadPoolExecutor(4) as pool:
        assert {dataset.digest for dataset in pool.map(load, ["mnist"] * 4)} == {digest}
    assert len(server.requests) == 1


IMAGES = np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8)
LABELS = [0, 1, 2] * 4


def cifar_archive(name, format):
    planes = IMAGES.transpose(0, 3, 1, 2).reshape(12, -1)
    fine = name == "cifar100"
    rows = {"data_batch_2": range(4, 8), "test_batch": range(8, 12), "data_batch_1": range(4)}
    members = {}
    for batch, some in ({"train": range(8), "test": range(8, 12)} if fine else rows).items():
        if format == "binary":
            members[f"{batch}.bin"] = b"".join(bytes([19] * fine + [LABELS[r], *planes[r]]) for r in some)
        else:
            members[batch] = pickle.dumps(
                {"data": planes[some], "fine_" * fine + "labels": [LABELS[r] for r in some]}
            )
    if format == "binary":
        members["fine_label_names.txt" if fine else "batches.meta.txt"] = b"ant\nbee\ncat\n\n"
    else:
        members["meta" if fine else "batches.meta"] = pickle.dumps(
            {"fine_" * fine + "label_names": ["ant", "bee", "cat"]}
        )
    return tar_bytes({f"{name}/{member}": data for member, data in members.items()})


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
@pytest.mark.parametrize(("format", "behaviour"), [("binary", "encoded"), ("python", "labelled")])
def test_cifar_is_read_only_once_its_hash_matches(
    server, mirrors, load, monkeypatch, name, format, behaviour
):
    server.files["cifar.tar.gz"] = archive = cifar_archive(name, format)
    mirrors(f"{name} {format} {server.url}/{behaviour}/cifar.tar.gz")
    with pytest.raises(MnistlabError, match=f"is not {name}: its SHA-256"):
        load(name)

    monkeypatch.setitem(
        BUILTINS, name, replace(BUILTINS[name], archives=(hashlib.sha256(archive).hexdigest(),))
    )
    dataset = load(name)
    assert np.array_equal(np.concatenate([dataset.train.images, dataset.test.images]), IMAGES)
    assert (dataset.train.labels.tolist(), dataset.classes) == (LABELS[:8], ("ant", "bee", "cat"))


def test_a_cifar_archive_by_path_is_never_unpickled(tmp_path, load, refusal):
    for format in ("binary", "python"):
        (tmp_path / f"{format}.tar.gz").write_bytes(cifar_archive("cifar10", format))
    assert np.array_equal(load(tmp_path / "binary.tar.gz").test.images, IMAGES[8:])
    assert "holds pickles" in refusal(tmp_path / "python.tar.gz")


def test_the_shipped_mirrors_cover_every_download():
    listed = {mirror.dataset for mirror in read_mirrors(shipped("data_mirrors.txt"))}
    assert listed == set(BUILTINS) - {"mnist-mini"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_mirrors_file_as_people_save_it(tmp_path, encoding):
    (tmp_path / "m.txt").write_bytes(
        "# café\r\n\r\n MNIST\tNPZ  file:///a b.npz  # ours\r\n".encode(encoding)
    )
    (mirror,) = read_mirrors(tmp_path / "m.txt")
    assert (mirror.dataset, mirror.format, mirror.url) == ("mnist", "npz", "file:///a b.npz")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("mnist http://me:secret@host/", "expected DATASET FORMAT URL"),
        ("mnsit npz file:///a", "Did you mean 'mnist'"),
        ("mnist npz https:///a", "URL is not valid"),
        ("cifar10 idx file:///a", "unknown cifar10 format"),
        ("mnist npz ftp://me:secret@host/a", "URL is not valid"),
    ],
)
def test_a_bad_mirror_line_is_named(tmp_path, line, cause):
    (tmp_path / "m.txt").write_text(f"# ours\n{line}\n")
    with pytest.raises(InputError, match=f"(?s)line 2: .*{cause}") as caught:
        read_mirrors(tmp_path / "m.txt")
    assert "secret" not in str(caught.value)
