import pytest

from kp_tf.config.loading import list_configs, load_config, serialize_config
from kp_tf.config.unused_settings import check_unused_settings
from kp_tf.errors import UserError


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        (
            "quickstart",
            [
                "crop.margin=1.5",
                "crop.boxes=detector",
                "predict.zooms=[0.5]",
                "data.backgrounds=missing",
                "predict.blend=0.5",
                "augment.rough_rotation=10",
            ],
        ),
        ("face_detector", ["augment.shift=0.1", "train.loss=wing", "data.points=[1]"]),
        ("ibug_resnet18", ["model.head.dropout=0.2"]),
    ],
)
def test_error_names_every_unused_setting(name, overrides):
    with pytest.raises(UserError) as error:
        check_unused_settings(load_config(name, overrides))
    keys = {line.split()[0] for line in str(error.value).splitlines()}
    assert keys == {override.partition("=")[0] for override in overrides}


def test_validation_share_is_unused_with_a_marked_split():
    check_unused_settings(load_config("finetune", data="faces"), ["data"])
    config = load_config("finetune", ["data.validation_share=0.3"], "faces")
    check_unused_settings(config)
    with pytest.raises(UserError, match=r"data\.validation_share has no effect"):
        check_unused_settings(config, ["data"])


def test_shipped_configs_have_no_unused_setting():
    for name in list_configs():
        check_unused_settings(load_config(name))


def test_setting_that_an_override_disables_is_exempt_also_in_the_stored_run(tmp_path):
    config, file = load_config("finetune", ["crop.region=frame"]), tmp_path / "config.yaml"
    check_unused_settings(config)
    file.write_text(serialize_config(config))
    with pytest.raises(UserError, match=r"crop\.boxes has no effect"):
        check_unused_settings(load_config(file))
    (tmp_path / "history.csv").touch()
    check_unused_settings(stored := load_config(file))
    assert stored == config
    with pytest.raises(UserError, match=r"crop\.margin has no effect"):
        check_unused_settings(load_config(file, ["crop.margin=1.5"]))
