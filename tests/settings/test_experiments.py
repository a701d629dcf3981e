import pytest

from yoda_stream.errors import SettingsError
from yoda_stream.settings import Settings, load_settings

ARMS = "arms = { control = {}, treatment = { objective = 'revenue' } }\n"


def load_text(tmp_path, text):
    path = tmp_path / "yoda.toml"
    path.write_text(text)
    return load_settings(path)


def test_experiments_on_different_placements_load_in_order(tmp_path):
    settings = load_text(
        tmp_path,
        f"[experiments.a]\nplacements = ['stream']\n{ARMS}"
        "[experiments.b]\nplacements = ['home', 'cart']\n"
        "arms = { old = { weight = 10, holdout = true }, new = { weight = 90 } }",
    )
    assert settings.experiments["b"].weights == [10, 90]
    assert Settings.model_validate_json(settings.model_dump_json()) == settings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            f"[experiments.a]\n{ARMS}[experiments.b]\nplacements = ['home']\n{ARMS}",
            "'a' and 'b' both change the placement 'home'",
        ),
        (f"[experiments.a]\nplacements = ['hom']\n{ARMS}", "unknown placement 'hom'"),
        ("[experiments.a]\narms = { x = {} }", "at least 2"),
        ("[experiments.a]\narms = { x = {}, y = { weight = 0 } }", "arms.y.weight"),
        ("[experiments.a]\narms = { x = {}, y = { strategy = 'best' } }", "'for_you'"),
        ("[experiments.a]\narms = { x = {}, y = { holdout = true, model = 'v' } }", "no model"),
        (f"[experiments.'a.b']\n{ARMS}", "should match pattern"),
    ],
)
def test_an_invalid_experiment_is_refused(tmp_path, text, message):
    with pytest.raises(SettingsError, match=message):
        load_text(tmp_path, text)
