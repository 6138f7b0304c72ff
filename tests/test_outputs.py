import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kp_tf.errors import UserError
from kp_tf.outputs import MANIFEST_FILE, OutputGuard


def test_modified_or_copied_output_is_not_overwritten(tmp_path):
    file = tmp_path / "new/a.txt"
    for content in (b"one", b"two"):
        OutputGuard().write_bytes(file, content)
    shutil.copy(file, tmp_path / "new/kept.txt")
    file.write_bytes(b"tw0")
    for path in (file, tmp_path / "new/kept.txt"):
        with pytest.raises(UserError, match="not overwritten"):
            OutputGuard().write_bytes(path, b"three")
    assert file.read_bytes() == b"tw0"


def test_manifest_stays_valid_when_its_directory_moves(tmp_path):
    OutputGuard().write_bytes(tmp_path / "here/a.txt", b"one")
    (tmp_path / "here").rename(tmp_path / "there")
    assert OutputGuard().is_unmodified_output(tmp_path / "there/a.txt")


def test_edit_during_a_write_is_not_overwritten(tmp_path):
    file = tmp_path / "a.txt"

    def write_with_concurrent_edit():
        with OutputGuard().write_atomically(file) as temporary_path:
            temporary_path.write_text("predicted")
            file.write_text("corrected")

    with pytest.raises(UserError, match="not overwritten"):
        write_with_concurrent_edit()
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["corrected"]


def test_output_is_replaced_only_by_its_own_type(tmp_path):
    OutputGuard("table").write_bytes(tmp_path / "a.txt", b"one")
    with pytest.raises(UserError, match="not overwritten"):
        OutputGuard("report").write_bytes(tmp_path / "a.txt", b"two")


def test_stored_manifest_format_is_stable(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"one")
    (tmp_path / ".kp_tf-outputs").write_text("\n2aa937e57be10c60e23fb06fd1a4b6a3")
    assert OutputGuard().is_unmodified_output(tmp_path / "a.txt")


def test_concurrent_writer_is_rejected_and_keeps_its_temporary_file(tmp_path):
    def write(name):
        with OutputGuard().write_atomically(tmp_path / name) as temporary_path:
            temporary_path.write_text("second")

    with OutputGuard().write_atomically(tmp_path / "a") as path, ThreadPoolExecutor() as pool:
        path.write_text("first")
        with pytest.raises(UserError, match="another run is writing"):
            pool.submit(write, "a").result()
        pool.submit(write, "b").result()
    assert [(tmp_path / name).read_text() for name in "ab"] == ["first", "second"]


@pytest.mark.parametrize(
    ("signal_name", "rename_count", "expected"),
    [("SIGINT", 1, "old"), ("SIGKILL", 1, "old"), ("SIGKILL", 2, "new")],
)
def test_interrupted_directory_replacement_leaves_one_version(
    tmp_path, signal_name, rename_count, expected
):
    script = f"""
import signal
from pathlib import Path
from kp_tf.cli.signals import exit_on_signal
from kp_tf.outputs import OutputGuard

rename, renamed = Path.rename, []
def rename_and_signal(source, target):
    renamed.append(rename(source, target))
    if len(renamed) == {rename_count}:
        signal.raise_signal(signal.{signal_name})
Path.rename = rename_and_signal
signal.signal(signal.SIGINT, signal.default_int_handler)
for text in ("old", "new"):
    guard = OutputGuard(is_directory=True)
    with exit_on_signal(""), guard.write_atomically(Path({str(tmp_path)!r}, "model")) as path:
        path.mkdir()
        (path / "weights").write_text(text)
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1])
    assert result.returncode == (130 if signal_name == "SIGINT" else -signal.SIGKILL)
    if signal_name == "SIGKILL":
        assert list(tmp_path.glob(".unfinished*"))
        OutputGuard().write_bytes(tmp_path / "other", b"next run")
    assert {entry.name for entry in tmp_path.iterdir()} - {"other"} == {"model", MANIFEST_FILE}
    assert (tmp_path / "model/weights").read_text() == expected
    assert OutputGuard(is_directory=True).is_unmodified_output(tmp_path / "model")


def test_truncated_manifest_entry_is_ignored(tmp_path):
    OutputGuard().write_files({tmp_path / "a": b"one"}, "first")
    manifest = tmp_path / MANIFEST_FILE
    manifest.write_bytes(manifest.read_bytes()[:-3])
    OutputGuard().write_files({tmp_path / "a": b"two"}, "first")
    with pytest.raises(UserError, match="different input"):
        OutputGuard().write_files({tmp_path / "a": b"three"}, "second")
