"""The base class of every config section."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from kp_tf.errors import suggest_name


class Section(BaseModel):
    """Immutable settings. An unknown key raises an error that suggests the closest valid key."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'; {suggest_name(key, cls.model_fields)}")
        return values
