"""Profiles: what the ended sessions of a visitor or a user contribute to later lists."""
