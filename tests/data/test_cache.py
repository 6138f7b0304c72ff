import os
import subprocess
import sys

import numpy as np
import pytest

from kp_tf.cache import evict_cache_files, get_cache_file, load_cached
from kp_tf.config.schema import Crop
from kp_tf.data.crops import THUMBNAIL, load_crops
from kp_tf.data.scene_examples import SceneExamples
from kp_tf.errors import UserError
from kp_tf.formats.synthetic import generate_faces

FACES = generate_faces("synthetic:4").faces
HOLD_LEASE = (
    "import pathlib, sys; from kp_tf.cache_eviction import lease_file; "
    "lease_file(pathlib.Path(sys.argv[1])); print(flush=True); sys.stdin.read()"
)
CORRUPTIONS = {
    "zeroed": lambda content: bytes(len(content)),
    "one bit": lambda content: bytes([content[0] ^ 1]) + content[1:],
    "truncated": lambda content: content[:100],
    "empty": lambda content: b"",
}


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("KP_TF_CACHE", str(tmp_path))


def write_unleased_file(key, last_use):
    file = get_cache_file([], key, ".crops")
    file.write_bytes(bytes(1000))
    os.utime(file, (last_use, last_use))
    return file


def add_file(key):
    load_cached(file := get_cache_file([], key, ".crops"), lambda: [bytes(996)])
    evict_cache_files()
    return file


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_shard_and_level_are_rebuilt(tmp_path, corruption):
    def load_files():
        SceneExamples(load_crops(FACES, THUMBNAIL), (), Crop(width=32, height=32))
        return {file: file.read_bytes() for file in tmp_path.glob("*.*")}

    expected = load_files()
    assert {file.suffix for file in expected} == {".crops", ".gray"}
    for file, content in expected.items():
        file.write_bytes(CORRUPTIONS[corruption](content))
    assert load_files() == expected


def test_least_recently_used_files_are_evicted(tmp_path, monkeypatch):
    monkeypatch.setenv("KP_TF_CACHE_GB", "3.5e-6")
    (user_file := tmp_path / "faces.npz").write_bytes(bytes(5000))
    files = [write_unleased_file(key, last_use) for key, last_use in enumerate([3, 1, 4, 2])]
    (debris := tmp_path / f".unfinished-0000-{files[0].name}").touch()
    files += [add_file("new"), user_file, debris]
    assert [file.exists() for file in files] == [True, False, True, False, True, True, False]


def test_reading_records_the_last_use():
    os.utime(file := add_file("key"), (1, 1))
    assert np.all(np.frombuffer(load_cached(file, pytest.fail), np.uint8) == 0)
    assert file.stat().st_mtime > 1


def test_file_is_not_evicted_until_its_process_exits(monkeypatch):
    monkeypatch.setenv("KP_TF_CACHE_GB", "0")
    leased, unleased = write_unleased_file(0, 1), write_unleased_file(1, 2)
    command = [sys.executable, "-c", HOLD_LEASE, leased]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        local = add_file("first")
        assert (leased.exists(), unleased.exists()) == (True, False)
        process.kill()
    add_file("second")
    assert (leased.exists(), local.exists()) == (False, True)


def test_invalid_limit_raises(monkeypatch):
    monkeypatch.setenv("KP_TF_CACHE_GB", "large")
    with pytest.raises(UserError, match="KP_TF_CACHE_GB=large"):
        add_file("key")
