"""What the sandbox hides and forbids, and that Octavo has never run into it."""

import re

import pytest
from deployment import PARTS, SERVICE, TARGET

WRITABLE = ["/var/cache/octavo", "/var/lib/octavo", "/tmp"]
# The guest's root lets anyone write to these, so only the sandbox can refuse.
READ_ONLY = ["/run/shared", "/srv/shared"]
HIDDEN = ["/home/seen", "/root/seen", "/tmp/seen"]
# RestrictNamespaces cannot read this call's flags, so it says that there is no such call, and glibc uses `clone`.
CLONE3 = "435"


def denied_calls(guest):
    """The program and the system call's number, for each call of the service's user that was denied in any boot."""
    records = guest.run("journalctl --sync; journalctl _TRANSPORT=audit --output cat")
    return set(re.findall(rf'SECCOMP .* uid={guest.run("id -u octavo")} .* comm="(.+?)" .* syscall=(\d+)', records))


@pytest.mark.parametrize(("layout", "units"), [(SERVICE, [SERVICE]), (TARGET, PARTS)], ids=["service", "target"])
def test_each_service_sees_and_writes_only_what_the_manual_says(deployment, guest, layout, units):
    guest.run(f"mkdir -p -m 777 {' '.join(READ_ONLY)}; touch {' '.join(HIDDEN)}")
    deployment.serve(layout)
    for unit in units:
        pid = deployment.show(unit, "MainPID")
        status = dict(line.split(":\t", 1) for line in guest.run(f"cat /proc/{pid}/status").splitlines())
        assert (status["Seccomp"], status["NoNewPrivs"], int(status["CapBnd"], 16)) == ("2", "1", 0)
        assert guest.run(f"ps -o user= {pid}") == "octavo"
        inside = f"nsenter --mount --target {pid} find {' '.join(WRITABLE + READ_ONLY + HIDDEN)} -maxdepth 0"
        assert guest.attempt(inside).stdout.split() == WRITABLE + READ_ONLY
        assert guest.attempt(f"{inside} -writable").stdout.split() == WRITABLE


def test_no_system_call_of_octavo_was_denied(guest):
    # A call that must be denied shows that the log works.
    sandbox = "-p User=octavo -p SystemCallFilter=@system-service -p SystemCallErrorNumber=EPERM"
    guest.attempt(f"systemd-run --wait {sandbox} chroot / true")
    assert {(program, call) for program, call in denied_calls(guest) if call != CLONE3} == {("chroot", "161")}


def test_no_service_has_logged_a_refusal_or_a_traceback(guest):
    lines = guest.run("journalctl --unit 'octavo*' --output cat").splitlines()
    assert [line for line in lines if re.search("Traceback|not permitted|Read-only file", line)] == []
