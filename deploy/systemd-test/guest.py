"""A Debian guest under QEMU, driven over SSH. It can reach nothing but the ports that are forwarded to it."""

import contextlib
import socket
import subprocess
import time
from pathlib import Path

# It only bounds a check that has failed. Emulation on a busy host takes minutes to import torch.
PATIENCE_S = 1200
# SYSTEMD_LOG_SECCOMP has the kernel log each call that a filter denies.
KERNEL_ARGUMENTS = "root=/dev/nvme0n1 rw console=ttyS0 quiet SYSTEMD_LOG_SECCOMP=1"
# These only make emulation faster.
KERNEL_ARGUMENTS += " mitigations=off norandmaps init_on_alloc=0 systemd.mask=getty.target"


def wait_until(condition):
    """Returns the condition's first true value. It asks seldom, since each question takes the guest's only core."""
    deadline_s = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline_s, "it never happened"
        time.sleep(2)
    return value


def _free_ports(count):
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Guest:
    def __init__(self, work: Path):
        self.work = work
        # The port on the host's loopback for each of the guest's.
        self.ports = dict(zip((22, 7000, 8000), _free_ports(3), strict=True))
        self._ssh = ["ssh", "-F", str(work / "ssh_config"), "guest"]
        (self.work / "ssh_config").write_text(
            f"Hostname 127.0.0.1\nPort {self.ports[22]}\nUser root\nIdentityFile {self.work}/key\nBatchMode yes\n"
            f"StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nLogLevel error\nConnectTimeout 60\n"
            f"ControlMaster auto\nControlPath {self.work}/ssh_socket\nControlPersist yes\n"
        )

    def boot(self, accelerator):
        """Boots the image, whose file no run changes, and returns QEMU's process. An NVMe disk needs no initrd."""
        [kernel] = self.work.glob("root/boot/vmlinuz-*")
        forwards = ",".join(f"hostfwd=tcp:127.0.0.1:{outer}-10.0.2.15:{inner}" for inner, outer in self.ports.items())
        command = ["qemu-system-x86_64", "-nodefaults", "-display", "none", "-serial", f"file:{self.work}/console.log"]
        command += ["-accel", accelerator, "-cpu", "max,la57=off,svm=off", "-smp", "1", "-m", "4G"]
        command += ["-kernel", kernel, "-append", KERNEL_ARGUMENTS, "-device", "nvme,drive=root,serial=root"]
        command += ["-drive", f"file={self.work}/disk.img,format=raw,if=none,id=root,snapshot=on"]
        command += ["-nic", f"user,model=virtio-net-pci,restrict=on,{forwards}"]
        return subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def attempt(self, script, stdin=""):
        """Runs a shell script as root."""
        command = [*self._ssh, f"set -e; {script}"]
        return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=PATIENCE_S)

    def succeeds(self, script):
        return self.attempt(script).returncode == 0

    def run(self, script, stdin=""):
        """Returns the output of a script that must succeed."""
        done = self.attempt(script, stdin)
        assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
        return done.stdout.strip()

    def write(self, path, text, mode="644", group="root"):
        self.run(f"install -D -m {mode} -g {group} /dev/stdin {path}", text)

    def update_octavo(self):
        """Replaces the image's Octavo with the latest that `make-image` has installed."""
        script = "cd /; rm -r opt/octavo/lib/*/site-packages/octavo root/octavo/deploy; tar --extract"
        with (self.work / "octavo.tar").open("rb") as archive:
            subprocess.run([*self._ssh, script], stdin=archive, check=True)

    def forward(self, guest_port, host_port):
        """Lets the guest reach a server on the host's loopback, until it reboots."""
        forward = f"127.0.0.1:{guest_port}:127.0.0.1:{host_port}"
        subprocess.run([*self._ssh[:-1], "-O", "forward", "-R", forward, "guest"], check=True)

    def boot_id(self):
        """An id that is new at each boot, or nothing while the guest does not answer."""
        return self.attempt("cat /proc/sys/kernel/random/boot_id").stdout

    def disconnect(self):
        subprocess.run([*self._ssh[:-1], "-O", "exit", "guest"], capture_output=True)
