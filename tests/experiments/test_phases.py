from yoda_stream.common.clock import DAY_MS
from yoda_stream.experiments.phases import apply_definitions, define_experiments
from yoda_stream.settings import Settings


def define_trial(**treatment):
    experiments = {"trial": {"arms": {"control": {}, "treatment": treatment}}}
    return define_experiments(Settings(experiments=experiments).experiments)


def apply_all(*changes):
    phases = ()
    for time_ms, definitions in changes:
        phases = apply_definitions(phases, definitions, time_ms)
    return [(phase.number, phase.start_ms, phase.stop_ms, phase.pauses) for phase in phases]


def test_a_second_worker_with_the_same_settings_changes_nothing():
    first = define_trial(rules={"block_items": list("abcdefghij"), "cap": {"x": 1, "y": 2}})
    second = define_trial(rules={"cap": {"y": 2, "x": 1}, "block_items": list("jihgfedcba")})
    assert apply_all((1, first), (2, second)) == [(1, 1, None, ())]


def test_a_change_of_weights_or_rules_starts_a_phase():
    changes = [
        define_trial(),
        define_trial(weight=3),
        define_trial(weight=3, rules={"same": ["a"]}),
    ]
    assert apply_all(*enumerate(changes, 1)) == [(1, 1, 2, ()), (2, 2, 3, ()), (3, 3, None, ())]


def test_only_a_short_stop_is_a_pause():
    trial = define_trial()
    assert apply_all((1, trial), (2, {}), (3, trial), (4, {}), (DAY_MS, trial)) == [
        (1, 1, 4, ((2, 3),)),
        (2, DAY_MS, None, ()),
    ]
