"""The base class of all settings sections."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """An immutable section that rejects unknown keys. Field docstrings become the user docs."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        hide_input_in_errors=True,
        ser_json_inf_nan="constants",  # The default, null, does not validate in the trainer.
    )
