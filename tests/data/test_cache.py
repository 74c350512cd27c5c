import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import xxhash

from mnistlab.data.cache import cache_root, entries
from tests.data.samples import digits, write_folder, write_image

posix_only = pytest.mark.skipif(not hasattr(os, "getuid"), reason="needs POSIX owners and modes")


def flip(data):
    return data[:5000] + bytes([data[5000] ^ 1]) + data[5001:]


@pytest.mark.parametrize("damage", [flip, lambda data: data[:-1], lambda data: data[:3], lambda data: b""])
def test_a_damaged_entry_heals(load, damage):
    pixels = load("mnist-mini").train.images.copy()
    (entry,) = entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert np.array_equal(load("mnist-mini").train.images, pixels)


def test_rereading_finds_an_edit_that_fixed_up_the_checksum(load):
    pixels = load("mnist-mini").train.images.copy()
    (entry,) = entries()
    edited = flip(entry.read_bytes())[:-8]
    entry.write_bytes(edited + xxhash.xxh3_64_digest(edited))
    assert not np.array_equal(load("mnist-mini").train.images, pixels)
    assert np.array_equal(load("mnist-mini", reread=True).train.images, pixels)


def test_rereading_an_unchanged_source_leaves_the_mapped_file_in_place(load):
    load("mnist-mini", size=(8, 8))
    before = [entry.stat().st_ino for entry in entries()]
    load("mnist-mini", size=(8, 8), reread=True)
    assert [entry.stat().st_ino for entry in entries()] == before


def test_a_wiped_cache_comes_back(load, own_cache):
    digest = load("mnist-mini").digest
    shutil.rmtree(own_cache)
    assert load("mnist-mini").digest == digest


def test_a_cached_builtin_is_mapped_and_imports_nothing_heavy(load):
    images = load("mnist-mini").train.images
    assert images.flags.c_contiguous and not images.flags.owndata and not images.flags.writeable
    script = (
        "import sys; from mnistlab.data.load import load_dataset; load_dataset('mnist-mini');"
        "print({'requests', 'PIL', 'torch', 'yaml', 'filelock'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_source_files_are_read_again_only_when_they_change(tmp_path, load):
    folder = write_folder(tmp_path / "set", digits())
    image = folder / "train/0/0.png"

    def loaded(**options):
        time.sleep(0.05)  # a file that was written a moment ago is never trusted
        jobs = []
        return load(folder, progress=lambda what, *_: jobs.append(what), **options).digest, bool(jobs)

    original, _ = loaded()
    assert loaded() == (original, False)
    assert loaded(reread=True) == (original, True)

    shutil.copy(image, folder / "train/1/extra.png")
    assert loaded()[0] != original
    (folder / "train/1/extra.png").unlink()
    assert loaded() == (original, True)

    before = image.stat()
    write_image(image, np.zeros((28, 28), np.uint8))
    os.truncate(image, before.st_size)
    os.utime(image, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert loaded()[0] != original
    assert len(entries()) == 1


@posix_only
def test_the_default_cache_is_private(monkeypatch, own_cache):
    monkeypatch.delenv("MNISTLAB_CACHE")
    assert cache_root().parent == own_cache.parent
    assert cache_root().stat().st_mode & 0o777 == 0o700


@posix_only
def test_a_cache_that_others_control_is_refused(refusal, own_cache, monkeypatch):
    cache_root().chmod(0o777)
    assert "any user can write" in refusal("mnist-mini")
    monkeypatch.setattr("os.getuid", lambda: own_cache.stat().st_uid + 1)
    assert "belongs to another user" in refusal("mnist-mini")
