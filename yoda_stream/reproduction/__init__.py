"""The experiments of the two papers, for `yoda-stream reproduce`."""
