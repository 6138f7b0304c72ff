import subprocess
import sys

import pytest

# Aborts on an exception, as TensorFlow's C++ does.
INTERRUPT_SCRIPT = """
import os, signal, sys
from kp_tf.cli.signals import exit_on_signal
previous = getattr(signal, sys.argv[1])
signal.signal(signal.SIGINT, previous)
with exit_on_signal("never shown"):
    pass
assert signal.getsignal(signal.SIGINT) is previous
with exit_on_signal("Stopped"):
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        os.abort()
"""


@pytest.mark.parametrize(
    ("handler", "status", "errors"), [("default_int_handler", 130, "Stopped\n"), ("SIG_IGN", 0, "")]
)
def test_sigint_exits_without_an_exception_unless_ignored(handler, status, errors):
    result = subprocess.run(
        [sys.executable, "-c", INTERRUPT_SCRIPT, handler], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (status, errors)


WRITE_SCRIPT = """
import signal, sys
from pathlib import Path
from kp_tf.files import write_atomically
from kp_tf.cli.signals import exit_on_signal
signal.signal(signal.SIGINT, signal.default_int_handler)
with exit_on_signal("Stopped"), write_atomically(Path(sys.argv[2])) as temporary_path:
    temporary_path.write_text("partial")
    signal.raise_signal(getattr(signal, sys.argv[1]))
"""


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", -15)])
def test_signal_removes_temporary_files(tmp_path, name, status):
    result = subprocess.run([sys.executable, "-c", WRITE_SCRIPT, name, tmp_path / "file"])
    assert (result.returncode, list(tmp_path.iterdir())) == (status, [])
