import polars as pl

from tests.support.list_ids import encode_list_id
from yoda_stream.domain.list_ids import decode_list_ids, format_list_prefix


def decode_rows(list_ids):
    frame = pl.DataFrame({"list_id": list_ids})
    return frame.select(decode_list_ids(pl.col("list_id")).struct.unnest()).rows()


def test_an_id_decodes_to_its_placement_and_arm():
    parts = [("home", None, None), ("cart", "trial", "old-system")]
    list_ids = [encode_list_id(format_list_prefix(*part), "s1", 7) for part in parts]
    assert decode_rows(list_ids) == parts


def test_an_id_of_another_form_decodes_to_nulls():
    assert set(decode_rows(["related_products", "home.1", "a.b." + "0" * 16])) == {(None,) * 3}


def test_each_list_has_its_own_repeatable_id():
    lists = [(f"s{number}", seq) for number in range(50) for seq in (*range(50), 2**32, 2**40)]
    list_ids = [encode_list_id("stream.", *key) for key in lists]
    assert len(set(list_ids)) == len(lists)
    assert list_ids == [encode_list_id("stream.", *key) for key in lists]
