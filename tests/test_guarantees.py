import re
from pathlib import Path

TESTS = Path(__file__).parent


def test_every_test_that_the_guarantees_cite_exists():
    cited = re.findall(r"`(test_\w+)`", (TESTS.parent / "docs/guarantees.md").read_text())
    sources = "".join(path.read_text() for path in TESTS.rglob("test_*.py"))
    assert cited
    assert [name for name in cited if f"def {name}(" not in sources] == []
