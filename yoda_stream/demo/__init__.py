"""The local broker, the generated shop and the demo."""
