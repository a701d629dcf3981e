"""The migration of the release's `yoda` arrays to the current layout."""

import dataclasses

import numpy as np
import pytest

from tests.support.engine import START_MS, EngineFixture, get_item_ids
from tests.upgrade.recorded import get_model_path
from yoda_stream.domain.click_frame import from_clicks
from yoda_stream.domain.types import Click
from yoda_stream.engine.profiles.tracker import ProfileMode
from yoda_stream.errors import ModelError
from yoda_stream.models.registry import open_scorer
from yoda_stream.models.serialization import load_model
from yoda_stream.models.yoda.migration import migrate_model
from yoda_stream.models.yoda.serving.aggregator import BIAS_ROW, CONTEXT_ROW, OUTPUT_ROW
from yoda_stream.models.yoda.serving.feature_layout import CandidateFeature, ContextFeature

MODEL = load_model(get_model_path("yoda"))
# The first and the last row of each block of a released aggregator, and their current rows.
CURRENT_ROWS = {
    0: CandidateFeature.NEWEST_NEXT,
    39: CandidateFeature.OLDER_PROPERTY_SIMILARITY,
    40: CandidateFeature.CELL_CONTIGUITY,
    47: CandidateFeature.CELL_INTENT,
    48: CONTEXT_ROW + ContextFeature.INVERSE_LENGTH,
    61: CONTEXT_ROW + ContextFeature.NEWEST_ENTRY_RATE,
    62: CONTEXT_ROW + ContextFeature.PREVIOUS_ATTENTION,
    63: CONTEXT_ROW + ContextFeature.PREVIOUS_RECENCY,
    64: CONTEXT_ROW + ContextFeature.PREVIOUS_REPETITION,
    71: CONTEXT_ROW + ContextFeature.FIRST_CANDIDATE_OLDER_SIMILARITY,
    72: BIAS_ROW,
    73: OUTPUT_ROW,
}


@pytest.mark.parametrize(("trend_index", "name"), [(0, "aggregator"), (1, "trend_aggregator")])
def test_every_head_gets_the_released_weights(trend_index, name):
    released = np.random.default_rng(0).uniform(1, 2, MODEL.arrays[name].shape).astype(np.float32)
    model = dataclasses.replace(MODEL, arrays=MODEL.arrays | {name: released})
    heads = migrate_model(model).arrays["heads"][:, :, trend_index]

    for weights in heads.reshape(-1, *heads.shape[2:]):
        np.testing.assert_array_equal(weights[[*CURRENT_ROWS.values()]], released[[*CURRENT_ROWS]])
        assert np.count_nonzero(weights) == released.size


def test_released_model_serves_a_personal_home_page():
    engine = EngineFixture(MODEL)
    rare_id = MODEL.items.item_ids[MODEL.items.n_clicked - 1]
    engine.profiles.enable_mode(ProfileMode.LOCAL)
    engine.profiles.add_history(from_clicks([Click("s", rare_id, START_MS, visitor_id="me")]))

    assert rare_id not in get_item_ids(engine.recommend(placement="home"))
    assert rare_id in get_item_ids(engine.recommend(placement="home", visitor_id="me"))


def test_newer_layout_is_rejected():
    arrays = migrate_model(MODEL).arrays | {"layout_version": np.array([3], np.int32)}

    with pytest.raises(ModelError, match=r"'layout_version' is 3.*upgrade yoda-stream"):
        open_scorer(dataclasses.replace(MODEL, arrays=arrays))
