import os

import hypothesis

# No broker of a test lives long enough to repay the CPU that Java's optimising compiler takes.
os.environ["JAVA_TOOL_OPTIONS"] = "-XX:TieredStopAtLevel=1"

pytest_plugins = [
    "tests.support.kafka",
    "tests.support.worker",
    "tests.support.commands",
    "tests.support.input_fixtures",
    "tests.support.secured",
    "tests.support.stream",
]

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=50,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("quick")
