import os

import pytest

from kp_tf.errors import UserError
from kp_tf.files import list_files, write_text_atomically


def test_atomic_write_follows_symbolic_links(tmp_path):
    (tmp_path / "link").symlink_to("file")
    write_text_atomically(tmp_path / "link", "text")
    assert (tmp_path / "file").read_text() == "text"
    assert (tmp_path / "link").is_symlink()


def test_atomic_write_rejects_a_named_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="not a file"):
        write_text_atomically(tmp_path / "pipe", "text")
    assert (tmp_path / "pipe").is_fifo()


def test_list_files_visits_linked_directories_once(tmp_path):
    for name, other in ("ab", "ba"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "image.jpg").touch()
        (tmp_path / name / "other").symlink_to(f"../{other}")
        (tmp_path / name / "up").symlink_to("..")
    assert list_files(tmp_path) == [tmp_path / "a/image.jpg", tmp_path / "b/image.jpg"]
    assert list_files(tmp_path / "a") == [tmp_path / "a/image.jpg", tmp_path / "a/other/image.jpg"]
