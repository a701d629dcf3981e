from yoda_stream.domain.click_fields import CLICK_FIELD_NAMES
from yoda_stream.domain.types import Click


def test_field_table_lists_the_fields_of_click_in_order():
    assert Click.__struct_fields__ == CLICK_FIELD_NAMES
