"""Kernels check no bounds, so an invalid model file must be rejected when it is loaded."""

import contextlib
import dataclasses
import itertools
import pickle

import msgspec
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.arrays import SEED
from tests.support.engine import EngineFixture
from yoda_stream.demo.shop import Shop
from yoda_stream.errors import ModelError
from yoda_stream.kernels.sparse_lists import build_single_list
from yoda_stream.models import serialization
from yoda_stream.models.history import History
from yoda_stream.models.registry import fit_model, open_scorer
from yoda_stream.models.serialization import load_model, save_model
from yoda_stream.models.stored_lists import to_named_arrays
from yoda_stream.models.trends import fit_trends
from yoda_stream.settings.model import ModelSettings

SHOP = Shop(40)


@pytest.fixture(scope="module")
def history():
    return History.from_clicks(SHOP.generate_history(100, span_ms=600_000), SHOP.build_catalog())


@pytest.fixture(scope="module")
def model(history):
    return fit_model(history, ModelSettings(yoda={"order": 2}))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("models") / "shop.yoda"


@pytest.fixture(scope="module")
def model_bytes(model, path):
    save_model(model, path)
    return path.read_bytes()


def open_bytes(path, content):
    path.unlink(missing_ok=True)  # An earlier model may still map the file.
    path.write_bytes(content)
    return open_scorer(load_model(path))


def save_and_load(model, path, **changes):
    """Change a model and give it a checksum that matches."""
    save_model(dataclasses.replace(model, **changes), path)
    return load_model(path)


def generate_invalid_arrays(array):
    """Yield variations that no kernel could read as it reads the original."""
    yield array[:-1]
    yield array[None]
    yield array.astype(np.float64)
    if array.dtype.itemsize > 1:
        for value in (np.nan, np.inf) if array.dtype.kind == "f" else (2**30, -2):
            changed = array.copy()
            changed.flat[-1] = value
            yield changed


@given(st.floats(0, 1, exclude_max=True))
def test_truncated_file_is_rejected(path, model_bytes, fraction):
    with pytest.raises(ModelError, match=r"shop\.yoda: not a whole"):
        open_bytes(path, model_bytes[: int(fraction * len(model_bytes))])


@settings(max_examples=100)
@given(st.booleans(), SEED)
def test_bit_flip_never_loads_a_different_model(model, path, model_bytes, in_header, seed):
    content = bytearray(model_bytes)
    random = np.random.default_rng(seed)
    end = 8 + int.from_bytes(model_bytes[:8], "little") if in_header else len(model_bytes)
    content[random.integers(end)] ^= 1 << int(random.integers(8))

    with contextlib.suppress(ModelError):
        loaded = open_bytes(path, content).model
        assert loaded.info == model.info
        assert all(np.array_equal(loaded.arrays[name], model.arrays[name]) for name in model.arrays)
        assert in_header


@pytest.mark.parametrize(
    "content",
    [b"session_id,item_id\n", pickle.dumps({}), safetensors.numpy.save({"weights": np.ones(3)})],
    ids=["csv", "pickle", "another program's tensors"],
)
def test_file_of_another_type_is_rejected(path, content):
    with pytest.raises(ModelError, match="not a whole yoda-stream model file"):
        open_bytes(path, content)


def test_missing_file_or_directory_is_rejected(tmp_path):
    with pytest.raises(ModelError, match="no such file"):
        load_model(tmp_path / "absent.yoda")
    with pytest.raises(ModelError, match=tmp_path.name):
        load_model(tmp_path)


def test_newer_format_is_rejected_with_an_upgrade_hint(model, path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(serialization, "FORMAT_VERSION", serialization.FORMAT_VERSION + 1)
        save_model(model, path)

    with pytest.raises(ModelError, match=r"model format \d+ .* upgrade yoda-stream"):
        load_model(path)


@pytest.mark.parametrize("change", [{"algorithm": "later"}, {"options": {"order": 3}}])
def test_unknown_algorithm_or_option_is_rejected(model, path, change):
    with pytest.raises(ModelError):
        open_scorer(save_and_load(model, path, info=msgspec.structs.replace(model.info, **change)))


def test_invalid_array_is_rejected_despite_a_valid_checksum(model, path):
    # No kernel uses the values of these as an index, and the last may have any length.
    applicable = dict.fromkeys(["cluster_sizes", "cell_pairs", "one_off_categories"], (0, 3))
    applicable["repurchased_categories"] = (1, 3)
    for name, array in model.arrays.items():
        variations = generate_invalid_arrays(array)
        for changed in itertools.islice(variations, *applicable.get(name, (0, None))):
            loaded = save_and_load(model, path, arrays=model.arrays | {name: changed})
            with pytest.raises(ModelError, match="model array"):
                open_scorer(loaded)


def test_invalid_item_index_is_rejected(model, path):
    items = model.items
    changes = [{"item_ids": items.item_ids[:-1]}, {"popularity": items.popularity[::-1].copy()}]
    for name in ("variant_rows", "popularity"):
        changes += [{name: changed} for changed in generate_invalid_arrays(getattr(items, name))]

    for change in changes:
        with pytest.raises(ModelError):
            save_and_load(model, path, items=dataclasses.replace(items, **change))


def test_invalid_trends_array_is_rejected(history, model, path):
    trends = fit_trends(history, 0)
    engine = EngineFixture(model)
    shop_wide = to_named_arrays("shop_wide", build_single_list(np.arange(2), np.ones(2), 2))
    trends = dataclasses.replace(trends, arrays=trends.arrays | shop_wide)  # Not an empty list.
    for name, array in trends.arrays.items():
        for changed in generate_invalid_arrays(array):
            loaded = save_and_load(trends, path, arrays=trends.arrays | {name: changed})
            with pytest.raises(ModelError, match="model array"):
                engine.set_trends(loaded)


def test_failed_save_leaves_no_temporary_file(model, tmp_path):
    (tmp_path / "existing_directory").mkdir()
    with pytest.raises(ModelError, match="cannot write the model"):
        save_model(model, tmp_path / "existing_directory")

    assert [path.name for path in tmp_path.iterdir()] == ["existing_directory"]
