"""`octavo.target`, a service for each actor, with fake workers."""

import re

import pytest
from deployment import FAKE, GATEWAY, PARTS, PROMPT, REPLICA, SCHEDULER, SERVICE, TARGET, TOKENIZER, StreamError
from guest import wait_until

SETTINGS = FAKE | {"replicas": 2}
NAMES = ["chat", "chat.gateway", "chat.scheduler", "chat.replica-0"]
SECOND_REPLICA = "octavo-replica@1.service"


@pytest.fixture
def target(deployment):
    deployment.serve(TARGET, SETTINGS).wait_until_whole()
    deployment.assert_serves()
    return deployment


def supervisors(deployment):
    return dict(zip(PARTS, deployment.show(" ".join(PARTS), "MainPID").split(), strict=True))


def in_journal(deployment, verb):
    return re.findall(rf"systemd\[1]: {verb} (octavo-\S+)", deployment.journal())


def test_start_returns_once_each_part_is_ready_in_turn(deployment):
    deployment.configure(SETTINGS)
    deployment.serve(TARGET, SETTINGS)
    assert deployment.code("/health") == 200
    assert in_journal(deployment, "(?:Starting|Started)") == [unit for unit in PARTS for _ in range(2)]
    assert "Failed" not in deployment.journal()


def test_ps_lists_each_part(target):
    assert target.listed() == dict.fromkeys(NAMES, "ready")


def test_only_the_gateway_has_the_api_key_and_only_replicas_see_gpus(target, guest):
    assert target.code("/status", key="wrong") == 401
    guest.run("test -e /dev/nvidia0 || mknod -m 666 /dev/nvidia0 c 1 3")
    for unit, pid in supervisors(target).items():
        inside = f"nsenter --mount --target {pid} sudo -u octavo"
        assert guest.succeeds(f"{inside} test -r /run/credentials/{GATEWAY}/api-key") == (unit == GATEWAY)
        assert guest.succeeds(f"test -e /proc/{pid}/root/dev/nvidia0") == (unit == REPLICA)
    guest.run("rm /dev/nvidia0")


def test_a_stream_continues_once_its_replica_is_back(target, guest):
    before, finish = supervisors(target), target.open_stream()
    guest.run(f"systemctl restart {REPLICA}")
    assert finish() == target.undisturbed
    assert [unit for unit, pid in supervisors(target).items() if pid != before[unit]] == [REPLICA]


def test_a_second_replica_is_enabled_and_takes_over_a_stream(target, guest):
    guest.run(f"systemctl stop {REPLICA}; systemctl enable --now {SECOND_REPLICA}")
    finish = target.open_stream(1000)
    guest.run(f"systemctl start {REPLICA}")
    assert (target.call("/status")["replicas"], target.open_requests()) == (2, 1)
    guest.run(f"systemctl disable --now {SECOND_REPLICA}")
    tokens = finish()
    assert len(tokens) == 1000 and tokens[: len(target.undisturbed)] == target.undisturbed


def test_open_requests_fail_when_the_scheduler_restarts(target, guest):
    finish = target.open_stream()
    guest.run(f"systemctl restart {SCHEDULER}")
    with pytest.raises(StreamError):
        finish()
    target.wait_until_whole()
    target.assert_serves()


def test_the_tokenizer_drains_and_nothing_is_served_until_it_is_back(target, guest):
    finish = target.open_stream()
    guest.run(f"systemctl stop {TOKENIZER}")
    assert finish() == target.undisturbed
    assert target.code("/v1/completions", {"model": "model", "prompt": PROMPT}) == 503
    guest.run(f"systemctl start {TOKENIZER}")
    target.wait_until_whole()
    target.assert_serves()


def test_the_gateway_drains_and_the_sdk_works_until_it_is_back(target, guest):
    finish = target.open_stream()
    guest.run(f"systemctl stop {GATEWAY}")
    assert finish() == target.undisturbed and target.code("/live") is None
    program = f"import octavo; print(octavo.connect('chat').generate([{PROMPT}], max_new_tokens=3)[0].token_ids)"
    assert target.as_service_user(f'python -c "{program}"') == str(target.undisturbed[:3])
    guest.run(f"systemctl start {GATEWAY}")
    target.assert_serves()


@pytest.mark.parametrize("fault", ["KILL", "STOP"])
@pytest.mark.parametrize("unit", PARTS)
def test_a_part_replaces_its_killed_or_frozen_actor(target, guest, unit, fault):
    before = supervisors(target)
    role = {REPLICA: "worker", SCHEDULER: "scheduler", TOKENIZER: "tokenizer", GATEWAY: "gateway"}[unit]
    victim = target.actor(role)["pid"]
    guest.run(f"kill -{fault} {victim}")
    wait_until(lambda: not guest.succeeds(f"test -e /proc/{victim}"))
    wait_until(lambda: "is back" in target.journal(unit))
    target.wait_until_whole()
    target.assert_serves()
    assert supervisors(target) == before


@pytest.mark.parametrize(("unit", "fault"), [*((unit, "KILL") for unit in PARTS), (REPLICA, "STOP")])
def test_systemd_restarts_only_the_part_whose_supervisor_is_killed_or_frozen(target, guest, unit, fault):
    before = supervisors(target)
    guest.run(f"kill -{fault} {before[unit]}")
    target.wait_for_restart(unit, before[unit])
    target.wait_until_whole()
    target.assert_serves()
    assert [one for one, pid in supervisors(target).items() if pid != before[one]] == [unit]


def test_a_restart_of_the_target_drains_and_restarts_every_part(target, guest):
    before, finish = supervisors(target), target.open_stream()
    guest.run(f"systemctl restart {TARGET}")
    assert finish() == target.undisturbed
    target.assert_serves()
    assert not set(supervisors(target).values()) & set(before.values())
    assert in_journal(target, "(?:Stopping|Stopped)") == [unit for unit in reversed(PARTS) for _ in range(2)]


def test_a_reboot_drains_and_every_part_comes_back(target):
    finish = target.open_stream()
    wait_for_boot = target.reboot()
    assert finish() == target.undisturbed
    wait_for_boot()
    target.assert_serves()
    assert "Failed" not in target.journal()


def test_every_part_comes_back_after_a_power_cut(target, guest):
    target.reboot("sync; echo b > /proc/sysrq-trigger")()
    target.assert_serves()
    assert target.listed() == dict.fromkeys(NAMES, "ready")
    assert len(guest.run("ls -d /var/lib/octavo/run/run-*").split()) == len(PARTS)


def test_the_service_and_the_target_replace_each_other(target, guest):
    guest.run(f"systemctl start {SERVICE}")
    assert target.listed() == {"chat": "ready"}
    guest.run(f"systemctl start {TARGET}")
    assert target.outcome(SERVICE) == ("inactive", "success")
    target.assert_serves()


def test_a_stop_lets_an_open_stream_finish_and_leaves_nothing(target, guest):
    finish = target.open_stream()
    guest.run(f"systemctl stop {TARGET}")
    assert finish() == target.undisturbed
    target.wait_for(SCHEDULER, "inactive", "failed")
    assert {target.outcome(unit) for unit in PARTS} == {("inactive", "success")}
    assert not guest.succeeds("pgrep -u octavo")


def test_the_start_waits_while_its_only_replica_has_failed(deployment, guest):
    deployment.configure(FAKE)
    guest.write(f"/run/systemd/system/{REPLICA}.d/fail.conf", "[Service]\nEnvironment=OCTAVO_DEVICE=abacus\n")
    guest.run(f"systemctl daemon-reload; systemctl start --no-block {TARGET}")
    wait_until(lambda: "loading the tokenizer took" in deployment.journal(TOKENIZER))
    guest.run(f"rm -r /run/systemd/system/{REPLICA}.d; systemctl daemon-reload")
    assert REPLICA in guest.run("systemctl --failed") and "abacus" in deployment.journal(REPLICA)
    assert deployment.show(TOKENIZER, "ActiveState") == "activating" and deployment.code("/live") is None
    guest.run(f"systemctl start {REPLICA}")
    deployment.wait_for(TARGET, "active")
    deployment.assert_serves()
