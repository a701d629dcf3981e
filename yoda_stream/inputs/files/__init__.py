"""Readers of whole files and directories."""
