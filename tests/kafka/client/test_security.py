import logging

import pytest

from tests.support.broadcast import write_history_file
from tests.support.kafka import produce, read_topic, wait_until
from tests.support.secured import LOGINS, PASSWORD
from tests.support.stream import make_click
from tests.support.worker import WorkerPool
from yoda_stream.errors import BrokerError, SettingsError

pytestmark = pytest.mark.kafka


@pytest.fixture
def plan(command):
    return command("topics", "plan", "--principal", "User:yoda", kafka__replication=1)


@pytest.mark.parametrize("way", LOGINS)
def test_the_doctor_accepts_exactly_what_the_plan_asks_for(secured, command, plan, way):
    secured.apply_plan(plan)
    report = command("doctor", **secured.get_login_settings(way))
    assert [line.split()[0] for line in report.splitlines()] == ["ok"] * 4


@pytest.mark.parametrize(
    ("left_out", "finding"),
    [
        (" --operation Write --operation DescribeConfigs", "Write, DescribeConfigs topic"),
        (" --operation Read\n", "Read group"),
        (" --operation Write\n", "Write transactional ids"),
    ],
)
def test_doctor_reports_a_missing_acl(secured, command, plan, capsys, left_out, finding):
    secured.apply_plan(plan.replace(left_out, " --operation Describe" + left_out[-1].strip("s")))
    with pytest.raises(BrokerError, match="rights are missing"):
        command("doctor", **secured.get_login_settings("PLAIN"))
    assert f"no right to {finding}" in capsys.readouterr().out


def test_missing_create_acl_error_suggests_topics_plan(secured, command, plan):
    secured.apply_plan(plan[plan.index("# Rights") :])
    with pytest.raises(BrokerError, match=r"we may not create it; `yoda-stream topics plan`"):
        command("topics", "create", **secured.get_login_settings("PLAIN"))


def test_describing_topics_does_not_auto_create_them(secured, command, namespace):
    with pytest.raises(BrokerError, match="does not exist"):
        command("models", "list", **secured.get_login_settings("tls"))
    assert not [name for name in secured.admin.list_topics().topics if name.startswith(namespace)]


def test_namespace_acls_do_not_cover_another_namespace(secured, command, plan, namespace):
    secured.apply_plan(plan)
    command("topics", "create", broker=secured.broker.address, namespace=f"{namespace}2")
    with pytest.raises(BrokerError, match="refuses us"):
        command("models", "list", **secured.get_login_settings("PLAIN"), namespace=f"{namespace}2")


@pytest.mark.parametrize(
    ("way", "left_out", "message"),
    [
        ("tls", ["kafka__ca_file"], "its certificate is not trusted"),
        ("mutual-tls", ["kafka__cert_file", "kafka__key_file"], "the broker hung up on SSL"),
        ("PLAIN", ["kafka__sasl_mechanism", "kafka__username", "kafka__password_file"], "hung up"),
    ],
)
def test_a_failed_connection_names_its_cause(secured, command, way, left_out, message):
    login = {
        name: value
        for name, value in secured.get_login_settings(way).items()
        if name not in left_out
    }
    with pytest.raises(BrokerError, match=message):
        command("doctor", **login, kafka__tls=True)


@pytest.mark.parametrize("way", ["PLAIN", "SCRAM-SHA-512"])
def test_login_error_omits_the_password(secured, command, caplog, way):
    login = secured.get_login_settings(way) | {"kafka__password": f"not-{PASSWORD}"}
    del login["kafka__password_file"]
    caplog.set_level(logging.DEBUG)
    with pytest.raises(BrokerError, match="refused the login of yoda") as error:
        command("doctor", **login)
    assert PASSWORD not in caplog.text + str(error.value)


def test_an_unreadable_secret_file_is_named(secured, command):
    with pytest.raises(SettingsError, match=r"kafka.password_file.*nowhere: No such file"):
        command(
            "doctor", **secured.get_login_settings("PLAIN") | {"kafka__password_file": "nowhere"}
        )


@pytest.mark.parametrize("way", [way for way in LOGINS if way != "SCRAM-SHA-256"])
def test_planned_acls_suffice_for_every_command(secured, command, plan, namespace, tmp_path, way):
    secured.apply_plan(plan)
    login = secured.get_login_settings(way)
    if way == "PLAIN":  # A password given in place must reach the trainer too.
        login["kafka__password"] = PASSWORD
        del login["kafka__password_file"]
    command("import", write_history_file(tmp_path, [make_click("old", "lid", 0)]), **login)
    with WorkerPool(tmp_path, namespace=namespace, model__algorithm="popular", **login) as workers:
        worker = workers.start(compaction__trends=False, worker__log_level="debug")
        wait_until(lambda: worker.get_metric("yoda_model_loads_total", outcome="adopted"))
        produce(secured.broker.address, f"{namespace}.clicks", [("s", make_click("s", "mug", 9))])
        (served,) = read_topic(secured.broker.address, f"{namespace}.recommendations", 1)
        assert b'"lid"' in served.value()
        assert "session ids found: 1" in command("forget", "--session", "s", **login)
        assert "pinned" in command("models", "pin", "live", **login)
        shown = worker.output + worker.get("/metrics")[1] + worker.get("/")[1]
    assert PASSWORD not in shown
    assert "Authorization" not in shown
