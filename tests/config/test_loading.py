import subprocess
import sys

import pytest

from kp_tf.config.loading import list_configs, load_config, serialize_config
from kp_tf.errors import UserError


@pytest.mark.parametrize("name", list_configs())
def test_serialized_config_round_trips(name, tmp_path):
    (tmp_path / "config.yaml").write_text(serialize_config(load_config(name)))
    assert load_config(tmp_path / "config.yaml") == load_config(name)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epocs=3", "train: unknown key 'epocs'; did you mean 'epochs'?"),
        ("trian.epochs=3", "did you mean 'train'?"),
        ("train.loss=wnig", "train.loss: unknown value 'wnig'; did you mean 'wing'?"),
        ("train.precision=bfloat16", "did you mean 'mixed_bfloat16'?"),
        ("model.backbone.type=resnet81", "did you mean 'resnet18'?"),
        ("model.backbone.activation=SELU", "model.backbone.activation: unknown value"),
        ("model.backbone.kernels=[3, 3]", "kernels needs one number, or 3"),
        ("model.backbone.kernels=[3, 0, 3]", "model.backbone.kernels.1: Input should be greater"),
        ("model.head={units: [3]}", "model.head: 'type' is missing"),
        ("crop={width: 32}", "crop: 'height' is missing"),
        ("train.epochs=0", "train.epochs: Input should be greater than 0"),
        ("train.learning_rate=.nan", "train.learning_rate"),
        ("train.epochs", "KEY=VALUE"),
        ("train.epochs.more=1", "'epochs' is a value"),
        ("format_version=2", "format_version"),
        ("augment.layers=[{name: keras.RandomRotation}]", "not a supported pixel-only layer"),
        ("augment.layers=[{name: keras_cv.RandomFlip}]", "not a supported pixel-only layer"),
        ("augment.layers=[{name: keras_cv.GridMsk}]", "did you mean 'keras_cv.GridMask'?"),
    ],
)
def test_invalid_override_is_named(override, message):
    with pytest.raises(UserError) as refusal:
        load_config("quickstart", [override])
    assert message in str(refusal.value)


def test_exponent_notation_is_parsed():
    assert load_config("quickstart", ["train.learning_rate=1e-4"]).train.learning_rate == 1e-4


@pytest.mark.parametrize(
    "text",
    ["seed: 1\nseed: 2", "seed: 1\nx: !!python/object/apply:os.getcwd []", "seed: 1\n\tx: 2"],
)
def test_invalid_yaml_error_names_line(text, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=r"bad.yaml, line 2"):
        load_config(tmp_path / "bad.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_are_read(encoding, tmp_path):
    text = list_configs()["quickstart"].read_text()
    (tmp_path / "mine.yaml").write_text(text, encoding, newline="\r\n")
    assert load_config(tmp_path / "mine.yaml") == load_config("quickstart")


def test_invalid_config_fails_before_tensorflow_import():
    script = (
        "import atexit, sys; atexit.register(lambda: print('tensorflow' in sys.modules));"
        "from kp_tf.cli import main;"
        "main(['train', '--config', 'quickstart', '--set', 'train.epocs=1'])"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "False\n")
    assert result.stderr.count("\n") == 1
    assert "'epochs'" in result.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {batch_size: 100000000}", "train.batch_size"),
        ("seed: 2024-01-01", "seed: Input should be a valid integer"),
        ("seed: 2024-13-45", "cannot be read"),
        (f"seed: {'9' * 5000}", "huge number"),
        (f"seed: {'[' * 50_000}", "deeply nested"),
        ("seed: &a [*a]", "too large"),
        (
            "a0: &a0 [1]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)),
            "too large",
        ),
    ],
    ids=["batch", "date", "no date", "integer", "nesting", "loop", "aliases"],
)
def test_extreme_values_give_one_error_line(tmp_path, text, message):
    file = tmp_path / "config.yaml"
    file.write_text(f"crop: {{width: 9, height: 9}}\nmodel: {{start_from: mobile}}\n{text}")
    with pytest.raises(UserError, match=message):
        load_config(file)
