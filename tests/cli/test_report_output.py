import shutil
from pathlib import Path

from kp_tf.outputs import OutputGuard
from kp_tf.report import runs


def test_report_is_replaced_only_if_it_shares_a_run(cli, tmp_path, monkeypatch):
    def write_comparison(directories, file):
        with OutputGuard().write_atomically(file) as temporary_path:
            temporary_path.write_text(" ".join(map(str, directories)))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runs, "write_comparison", write_comparison)
    for name in "abcd":
        shutil.copytree(Path(__file__).parents[1] / "format_1/run", name)
    assert [cli("report", *names)[0] for names in ("ab", "ac", "bd")] == [0, 0, 2]
    assert Path("comparison.html").read_text() == "a c"
    OutputGuard().write_bytes(Path("a/report.html"), b"written by training")
    assert "different input" in cli("report", "b", "--out", "a/report.html")[2]
