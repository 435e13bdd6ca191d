"""Makes the image, boots it and installs Octavo, once for all checks."""

import os
import shutil
import subprocess
from pathlib import Path

import manual
import pytest
from deployment import Deployment
from guest import Guest, wait_until

_PACKAGES = {"mmdebstrap": "mmdebstrap", "qemu-system-x86_64": "qemu-system-x86", "mke2fs": "e2fsprogs"}
_PACKAGES |= {"rsync": "rsync", "ssh": "openssh-client"}


def pytest_addoption(parser):
    parser.addoption("--work", type=Path, default="/var/cache/octavo-systemd-test", help="for the image and the logs")
    parser.addoption("--accel", default="tcg", help="QEMU's accelerator: tcg, which emulates, or kvm")


def pytest_sessionstart():
    if os.geteuid():
        raise pytest.UsageError("run this as root, since it makes the guest's image in a chroot")
    if missing := [package for program, package in _PACKAGES.items() if not shutil.which(program)]:
        raise pytest.UsageError(f"first run: apt-get install {' '.join(missing)}")


@pytest.fixture(scope="session")
def guest(request):
    (work := request.config.getoption("work").resolve()).mkdir(parents=True, exist_ok=True)
    make_image = Path(__file__).with_name("make-image")
    subprocess.run(["unshare", "--mount", make_image, work, manual.PIP_INSTALL], check=True)
    guest = Guest(work)
    with guest.boot(request.config.getoption("accel")) as qemu:
        try:
            wait_until(lambda: qemu.poll() is not None or guest.boot_id())
            guest.update_octavo()
            guest.run("\n".join(["cd /root/octavo", *manual.SET_UP]))
            yield guest
            (work / "journal.log").write_text(guest.run("journalctl --output short-precise"))
        finally:
            guest.disconnect()
            qemu.terminate()


@pytest.fixture(scope="session")
def _deployment(guest):
    return Deployment(guest)


@pytest.fixture
def deployment(_deployment):
    _deployment.mark_journal()
    yield _deployment
    print(_deployment.journal())  # pytest shows it if the check has failed
