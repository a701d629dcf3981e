from docs.generate import render_pages


def test_the_reference_pages_say_what_the_code_does():
    for path, text in render_pages().items():
        assert path.read_text(encoding="utf-8") == text, f"{path.name}: run `make reference`"
