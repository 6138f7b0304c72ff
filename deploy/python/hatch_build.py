"""Builds the wheel from the repository's package, excluding the Keras weights used for training."""

from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class InferenceBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        repository = Path(self.root).parents[1]
        build_data["force_include"][str(repository / "LICENSE")] = "kp_tf/LICENSE"
        for file in (repository / "kp_tf").rglob("*"):
            if file.is_file() and file.suffix not in (".keras", ".pyc"):
                build_data["force_include"][str(file)] = file.relative_to(repository).as_posix()
