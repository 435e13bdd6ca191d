"""`octavo.service`, with fake workers."""

import signal

import manual
import pytest
from deployment import BARE_CONFIG, FAKE, PROMPT, SERVICE, StreamError
from guest import wait_until

from support.servers import Server

CLUSTER = FAKE | {"cluster_listen": "0.0.0.0:7000", "cluster_key": "scheduler.key"}


@pytest.fixture
def service(deployment):
    deployment.serve(SERVICE).assert_serves()
    return deployment


def test_start_returns_once_requests_can_be_served(deployment):
    deployment.configure(FAKE)
    deployment.guest.run(manual.ENABLE)
    assert deployment.code("/health") == 200
    assert deployment.show(SERVICE, "StatusText") == "ready at https://0.0.0.0:8000"
    assert deployment.show(SERVICE, "TimeoutStartUSec") == "2h"
    assert "Failed" not in deployment.journal()


def test_the_api_key_is_needed_and_shown_nowhere(service, guest):
    assert (service.code("/status"), service.code("/status", key="wrong")) == (200, 401)
    assert not guest.succeeds("sudo -u octavo cat /etc/octavo/api-key")
    shown = guest.run("for pid in $(pgrep -u octavo); do cat /proc/$pid/{cmdline,environ}; done; journalctl")
    assert "OCTAVO_RUN_DIR" in shown and service.key not in shown
    assert not guest.succeeds("grep -rqFf /etc/octavo/api-key /var/lib/octavo /var/cache/octavo")


def test_ps_and_the_sdk_work_as_the_services_user(service):
    assert service.listed() == {"chat": "ready"}
    program = f"import octavo; print(octavo.connect('chat').generate([{PROMPT}], max_new_tokens=3)[0].token_ids)"
    assert service.as_service_user(f'python -c "{program}"') == str(service.undisturbed[:3])


def test_a_model_is_loaded_and_unloaded_while_it_serves(service):
    service.as_service_user("octavo load chat /srv/bare --served-model-name second")
    assert service.code("/v1/completions", {"model": "second", "prompt": PROMPT, "max_tokens": 1}) == 200
    service.as_service_user("octavo unload chat second")
    assert [model["id"] for model in service.call("/v1/models")["data"]] == ["model"]


def test_the_watchdog_is_fed_while_it_idles(service):
    supervisor, beats = service.show(SERVICE, "MainPID"), set()
    wait_until(lambda: beats.add(service.show(SERVICE, "WatchdogTimestampMonotonic")) or len(beats) == 3)
    assert service.show(SERVICE, "MainPID") == supervisor


@pytest.mark.parametrize("fault", ["KILL", "STOP"])
@pytest.mark.parametrize("role", ["worker", "scheduler", "tokenizer", "gateway"])
def test_octavo_replaces_a_killed_or_frozen_actor(service, guest, role, fault):
    supervisor, victim = service.show(SERVICE, "MainPID"), service.actor(role)["pid"]
    finish = service.open_stream()
    guest.run(f"kill -{fault} {victim}")
    if role == "worker":
        assert finish() == service.undisturbed
    else:
        with pytest.raises(Exception if role == "gateway" else StreamError):
            finish()
    wait_until(lambda: service.actor(role)["pid"] != victim)
    service.wait_until_whole()
    service.assert_serves()
    assert service.show(SERVICE, "MainPID") == supervisor and not guest.succeeds(f"test -e /proc/{victim}")


def test_a_worker_that_the_kernel_kills_for_memory_does_not_stop_the_service(service, guest):
    supervisor, victim = service.show(SERVICE, "MainPID"), service.actor("worker")["pid"]
    finish = service.open_stream()
    guest.run(f"echo 1000 > /proc/{victim}/oom_score_adj; echo f > /proc/sysrq-trigger")
    assert finish() == service.undisturbed
    assert "OOM killer" in service.journal() and service.show(SERVICE, "MainPID") == supervisor


@pytest.mark.parametrize(("fault", "result"), [("KILL", "signal"), ("STOP", "watchdog")])
def test_systemd_restarts_a_killed_or_frozen_supervisor(service, guest, fault, result):
    supervisor, before = service.show(SERVICE, "MainPID"), guest.run("pgrep -u octavo").split()
    guest.run(f"kill -{fault} {supervisor}")
    service.wait_for_restart(SERVICE, supervisor)
    service.assert_serves()
    assert f"Failed with result '{result}'" in service.journal()
    assert not set(before) & set(guest.run("pgrep -u octavo").split())
    assert len(guest.run("ls -d /var/lib/octavo/run/run-*").split()) == 1


def test_a_stop_lets_an_open_stream_finish_and_leaves_nothing(service, guest):
    finish = service.open_stream()
    guest.run(f"systemctl stop --no-block {SERVICE}")
    wait_until(lambda: service.code("/health") != 200)
    assert service.code("/v1/completions", {"model": "model", "prompt": PROMPT}) == 503
    assert service.open_requests() == 1
    assert finish() == service.undisturbed
    service.wait_for(SERVICE, "inactive", "failed")
    assert service.outcome(SERVICE) == ("inactive", "success")
    assert not guest.succeeds("pgrep -u octavo") and not guest.succeeds("ls -d /var/lib/octavo/run/run-*")


def test_a_stream_that_outlasts_the_drain_gets_an_error_before_systemd_kills(service, guest):
    finish = service.open_stream(10_000)
    guest.run(f"systemctl stop {SERVICE}")
    with pytest.raises(StreamError, match="stopping"):
        finish()
    assert service.outcome(SERVICE) == ("inactive", "success")


def test_a_restart_takes_a_new_api_key_and_environment(service, guest):
    old_key = service.key
    guest.run(next(line for line in manual.SET_UP if "api-key" in line))
    guest.write("/etc/octavo/environment", "OCTAVO_MAX_LENGTH=777\n", "600")
    guest.run(f"systemctl restart {SERVICE}; rm /etc/octavo/environment")
    service.key = guest.run("cat /etc/octavo/api-key")
    assert service.code("/status", key=old_key) == 401
    assert service.call("/v1/models")["data"][0]["max_model_len"] == 777
    guest.run(f"systemctl stop {SERVICE}")


def test_a_reboot_drains_and_the_service_comes_back(service):
    finish = service.open_stream()
    wait_for_boot = service.reboot()
    assert finish() == service.undisturbed
    wait_for_boot()
    service.assert_serves()
    assert "draining for up to" in service.journal() and "Failed" not in service.journal()


def test_another_host_joins_with_the_cluster_key(deployment, guest, tmp_path):
    guest.run("cd /etc/octavo; /opt/octavo/bin/octavo keygen .; chgrp octavo scheduler.key; chmod 640 scheduler.key")
    deployment.serve(SERVICE, CLUSTER)
    (tmp_path / "config.json").write_text(BARE_CONFIG)
    (key := tmp_path / "worker.key").write_text(guest.run("cat /etc/octavo/worker.key"))
    flags = ["--fake-workers", "--join", f"127.0.0.1:{guest.ports[7000]}", "--cluster-key", key]
    with Server(None, tmp_path, *flags) as other:
        wait_until(lambda: other.process.poll() is not None or deployment.call("/status")["replicas"] == 2)
        other.process.send_signal(signal.SIGTERM)
        assert other.process.wait() == 0


def test_a_crash_loop_leaves_the_unit_failed(deployment, guest):
    deployment.serve(SERVICE, FAKE | {"max_restarts": 1})
    supervisor = deployment.show(SERVICE, "MainPID")
    guest.run(f"while kill -0 {supervisor}; do pkill -KILL -P {supervisor} -f octavo.scheduler || true; sleep 1; done")
    deployment.wait_for(SERVICE, "failed", "activating")
    assert deployment.outcome(SERVICE) == ("failed", "exit-code")
    assert "gave up after 1 restarts in a row" in deployment.journal()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        pytest.param({"colour": "red"}, "colour", id="an unknown setting"),
        pytest.param({"model": "/home/bare"}, "/home/bare", id="a model in /home"),
        pytest.param({"tls_key": "root.key"}, "/etc/octavo/root.key", id="a TLS key that only root can read"),
    ],
)
def test_a_failed_start_stays_failed_and_the_journal_has_the_cause(deployment, guest, settings, cause):
    guest.run("cp -r /srv/bare /home; install -m 600 /etc/octavo/tls.key /etc/octavo/root.key")
    deployment.configure(FAKE | settings)
    assert not guest.succeeds(f"systemctl start {SERVICE}")
    assert deployment.outcome(SERVICE) == ("failed", "exit-code")
    assert cause in deployment.journal() and "Traceback" not in deployment.journal()


def test_it_does_not_start_without_the_api_keys_file(deployment, guest):
    deployment.configure(FAKE)
    guest.run("mv /etc/octavo/api-key /root")
    has_started = guest.succeeds(f"systemctl start {SERVICE}")
    guest.run("mv /root/api-key /etc/octavo")
    assert not has_started and "Failed to set up credentials" in deployment.journal()


def test_systemd_gives_up_after_ten_starts_until_reset_failed(deployment, guest):
    deployment.configure(FAKE)
    guest.run(f"systemctl start --no-block {SERVICE}")
    for _ in range(10):
        wait_until(lambda: deployment.show(SERVICE, "MainPID") != "0")
        guest.run(f"systemctl kill --signal KILL {SERVICE}")
    deployment.wait_for(SERVICE, "failed", "active")
    assert not guest.succeeds(f"systemctl start {SERVICE}") and "repeated too quickly" in deployment.journal()
    guest.run(f"systemctl reset-failed; systemctl start {SERVICE}")
    deployment.assert_serves()
