"""The offline stages that fit a `yoda` model."""
