import tomllib
from pathlib import Path


def test_version_option_prints_the_package_version(command):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert command("--version") == f"yoda-stream {project['version']}\n"
