from hypothesis import given
from hypothesis import strategies as st

from yoda_stream.kafka.client.group import MemberMetadata, assign_sticky

member_metadata = st.builds(
    MemberMetadata, st.just("a:1"), st.lists(st.integers(0, 15)), st.integers(0, 3)
)


@given(st.dictionaries(st.text(max_size=2), member_metadata, min_size=1), st.integers(1, 16))
def test_assignment_distributes_all_partitions_evenly(members, n_partitions):
    assignments = assign_sticky(members, n_partitions).values()
    assert sorted(number for partitions in assignments for number in partitions) == list(
        range(n_partitions)
    )
    assert max(map(len, assignments)) - min(map(len, assignments)) <= 1


@given(st.integers(1, 8), st.integers(1, 32))
def test_membership_change_moves_only_that_members_partitions(n_members, size):
    before = assign_sticky({f"w{n}": MemberMetadata("a:1") for n in range(n_members)}, size)
    members = {name: MemberMetadata("a:1", partitions, 1) for name, partitions in before.items()}

    joined = assign_sticky(members | {"new": MemberMetadata("a:2")}, size)
    assert all(set(joined[name]) <= set(before[name]) for name in before)
    assert len(joined["new"]) == size // (n_members + 1)

    if n_members > 1:
        del members["w0"]
        left = assign_sticky(members, size)
        assert all(set(left[name]) >= set(before[name]) for name in members)


def test_stale_member_metadata_loses_to_the_current_owner():
    members = {
        "away": MemberMetadata("a:1", [0], round=1),
        "present": MemberMetadata("a:2", [0], round=2),
    }
    assert assign_sticky(members, 2) == {"away": [1], "present": [0]}
