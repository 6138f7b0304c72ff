import os
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf
from hypothesis import settings

from kp_tf import train_model
from kp_tf.cli import main

# Two logical CPUs stand in for two GPUs. They can only be set before the first op.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    os.environ["KP_TF_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("KP_TF_DATA"):
        pytest.skip("set KP_TF_DATA to a directory with imm/, 300w/ and kaggle/")
    return Path(os.environ["KP_TF_DATA"]).resolve()


@pytest.fixture(scope="session")
def real_kaggle(real_data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("kaggle")
    subprocess.run([sys.executable, real_data / "write_kaggle_csv.py", directory], check=True)
    return directory


@pytest.fixture(scope="session")
def spatial_run(tmp_path_factory):
    """A small model trained on synthetic faces, on two replicas in mixed precision."""
    from tests.samples import TINY, TINY_SPATIAL, get_strategy

    overrides = [
        *TINY,
        "data.path=synthetic:300",
        "train={epochs: 2, repeats: 8, batch_size: 16, optimizer: muon, learning_rate: 0.01}",
        "train.precision=mixed_bfloat16",
        "train.averaging=0.1",
        "augment={flip: true, rotation: 10, rough_box: 0.3}",
        "predict={passes: 2, mirror: true, asymmetry: true}",
        *TINY_SPATIAL,
    ]
    directory = tmp_path_factory.mktemp("spatial")
    train_model("quickstart", None, directory, overrides=overrides, strategy=get_strategy(2))
    return directory


@pytest.fixture
def cli(capsys):
    """Runs `kp-tf` in this process. Returns its exit status, stdout and stderr."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run
