import graphlib
import json
import os
import re
import runpy
import shutil
import socket
import subprocess
import sys

import openai
import psutil
import pytest
import yaml

import octavo
from octavo.protocol.config.file import Config
from octavo.protocol.config.settings import parse_settings
from octavo.protocol.errors import StartupError, UnavailableError
from octavo.services.gateway.security.auth import tls_context
from support.servers import alive, command, wait_until
from support.systemd import DEPLOY, KEY, UNITS, Host, read_unit

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="systemd is for Linux")

GATEWAY, TOKENIZER, SCHEDULER = (f"octavo-actor@{role}.service" for role in ("gateway", "tokenizer", "scheduler"))
FIRST, SECOND = (f"octavo-replica@{number}.service" for number in range(2))
PARTS = [SCHEDULER, FIRST, SECOND, TOKENIZER, GATEWAY]
PROMPT = [5, 6, 7]


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def fake_host(model, **changes):
    return Host(**{"model": f'"{model}"', "port": 0, "fake_workers": "true", "fake_step_ms": 10} | changes)


def client(service, key=KEY):
    return openai.OpenAI(base_url=service.url, api_key=key, max_retries=0, timeout=60)


def status(service):
    return client(service).get("/status", cast_to=object)


def open_stream(service, count):
    """Returns after the first token. A fake token is a hash of all before it, so a gap or a repeat shows."""
    extra = {"ignore_eos": True, "return_token_ids": True}
    api = client(service).with_options(base_url=f"{service.url}/v1")
    chunks = api.completions.create(
        model="tiny", prompt=PROMPT, max_tokens=count, temperature=0, stream=True, extra_body=extra
    )
    first = next(chunks).choices[0].token_ids
    return lambda: first + [token for chunk in chunks for token in chunk.choices[0].token_ids]


@needs("systemd-analyze")
def test_systemd_finds_no_fault_in_any_unit(tmp_path):
    shutil.copytree(UNITS, tmp_path, dirs_exist_ok=True)
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        path.write_text(path.read_text().replace("/opt/octavo", sys.prefix))
    names = ["octavo.service", "octavo.target", *PARTS]
    assert {re.sub(r"@\w+", "@", name) for name in names} == {path.name for path in UNITS.iterdir() if path.is_file()}
    env = os.environ | {"SYSTEMD_UNIT_PATH": f"{tmp_path}:"}
    run = subprocess.run(["systemd-analyze", "verify", *names], env=env, capture_output=True, text=True)
    # It only warns of an unknown directive, and also of the host's own units.
    assert (run.returncode, [line for line in run.stderr.splitlines() if "octavo" in line]) == (0, []), run.stderr


@needs("systemd-sysusers")
def test_the_sysusers_file_makes_the_units_user(tmp_path):
    (tmp_path / "etc").mkdir()
    arguments = ["systemd-sysusers", "--dry-run", f"--root={tmp_path}", DEPLOY / "octavo.sysusers"]
    run = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert re.search(rf"Creating user '?{read_unit('octavo.service')['User'][0]}\b", run.stderr)


def test_the_parts_start_in_an_order_that_stops_the_gateway_first():
    order = graphlib.TopologicalSorter()
    for name in PARTS:
        unit = read_unit(name)
        order.add(name, *set(" ".join(unit["After"]).split()) & set(PARTS))
        for later in " ".join(unit["Before"]).split():
            order.add(later, name)
        assert unit["PartOf"] == ["octavo.target"]
    order.prepare()
    waves = []
    while ready := order.get_ready():
        waves.append(set(ready))
        order.done(*ready)
    assert waves == [{SCHEDULER}, {FIRST, SECOND}, {TOKENIZER}, {GATEWAY}]


@pytest.mark.parametrize("name", [SCHEDULER, FIRST, GATEWAY])
def test_each_part_has_the_timeouts_and_sandbox_of_the_single_service(name):
    whole, part = read_unit("octavo.service"), read_unit(name)
    differing = {key for key in {*whole, *part} if whole[key] != part[key]}
    differing -= {"Description", "After", "Before", "Conflicts", "PartOf", "WantedBy", "ExecStart"}
    of_gpu = set() if name == FIRST else {"ExecStartPre", "LimitMEMLOCK", "PrivateDevices", "ProtectClock"}
    assert differing == of_gpu | (set() if name == GATEWAY else {"LoadCredential"})
    assert part["ReadOnlyPaths"] == ["/run"]
    drain_s = Config(DEPLOY / "octavo.toml").values["drain_timeout_s"]
    assert int(part["TimeoutStopSec"][0].removesuffix("s")) >= drain_s + 15


def test_the_single_service_is_ready_guarded_watched_and_drained(tiny):
    with fake_host(tiny, served_model_name='"tiny"') as host:
        service = host.start("octavo.service").wait_for("READY=1")
        assert client(service, "wrong").get("/health", cast_to=object) == {"status": "ready"}
        with pytest.raises(openai.AuthenticationError):
            client(service, "wrong").get("/status", cast_to=object)
        assert {actor["state"] for actor in status(service)["actors"]} == {"ready"}
        processes = [supervisor := psutil.Process(service.process.pid), *supervisor.children()]
        assert not [one for one in processes if KEY in f"{one.cmdline()}{one.environ()}"]
        service.beats(2)

        undisturbed = open_stream(service, 20)()
        finish = open_stream(service, 200)
        service.stop()
        assert status(service)["running"] == 1
        assert (len(tokens := finish()), tokens[:20]) == (200, undisturbed)
        assert service.process.wait(60) == 0
        assert service.said.count("READY=1") == 1
        assert not alive(processes) and not list(host.run_dir.iterdir())
        assert KEY not in service.log and "WARNING" not in service.log.upper()


def test_a_service_that_cannot_start_fails_with_the_cause_and_is_never_ready(tiny):
    with fake_host(tiny) as host:
        (host.root / "etc/octavo/api-key").write_text("\n")
        service = host.start(GATEWAY)
        assert service.process.wait(60) == 1
        assert "API key must be one line" in service.log
        assert "READY=1" not in service.said


@pytest.mark.quick
def test_a_tls_key_that_cannot_be_read_is_named():
    settings = parse_settings({"model": "unused", "tls_cert": __file__, "tls_key": "/etc/octavo/absent.key"})
    with pytest.raises(StartupError, match=r"--tls-key: cannot read /etc/octavo/absent\.key: No such file"):
        tls_context(settings)


@pytest.mark.quick
def test_the_guests_checks_find_their_commands_in_the_manual():
    steps = runpy.run_path(DEPLOY / "systemd-test/manual.py")
    assert "pip install" in steps["PIP_INSTALL"] and steps["ENABLE"].startswith("systemctl enable --now octavo.service")
    assert steps["PS"].endswith("octavo ps")


def test_separate_services_serve_together_restart_alone_and_stop_in_order(tiny, monkeypatch):
    with fake_host(tiny, served_model_name='"tiny"', replicas=2) as host:
        monkeypatch.setenv("OCTAVO_RUN_DIR", str(host.run_dir))
        # The reverse of systemd's order. None may be ready while there is no scheduler.
        gateway, tokenizer, first = (host.start(name) for name in (GATEWAY, TOKENIZER, FIRST))
        wait_until(lambda: "loading the tokenizer took" in tokenizer.log and "are fake" in first.log)
        assert "READY=1" not in gateway.beats(2).said + tokenizer.said + first.said
        scheduler = host.start(SCHEDULER)
        for service in (scheduler, first, tokenizer, gateway):
            service.wait_for("READY=1")
        with pytest.raises(openai.AuthenticationError):
            client(gateway, "wrong").get("/status", cast_to=object)

        # The stream is on the first replica, since it is the only one so far.
        undisturbed = open_stream(gateway, 200)()
        finish = open_stream(gateway, 200)
        assert first.stop().process.wait(60) == 0
        assert status(gateway)["running"] + status(gateway)["waiting"] == 1
        first, second = (host.start(name).wait_for("READY=1") for name in (FIRST, SECOND))
        assert finish() == undisturbed

        services = (gateway, tokenizer, second, first, scheduler)
        pids = {child.pid for service in services for child in psutil.Process(service.process.pid).children()}
        assert {actor["pid"] for actor in status(gateway)["actors"] if actor["role"] != "supervisor"} == pids
        listed = {row["name"]: row["state"] for row in json.loads(command("ps", "--json").stdout)}
        names = ("chat", "chat.gateway", "chat.scheduler", "chat.replica-0", "chat.replica-1")
        assert listed == dict.fromkeys(names, "ready")

        with octavo.connect("chat") as sdk:
            assert scheduler.stop().process.wait(60) == 0
            with pytest.raises(UnavailableError):
                sdk.generate("Hello", max_new_tokens=3)
            scheduler = host.start(SCHEDULER).wait_for("READY=1")
            wait_until(lambda: status(gateway)["replicas"] == 2)
            assert sdk.generate([PROMPT], max_new_tokens=3)[0].token_ids == undisturbed[:3]

            finish = open_stream(gateway, 100)
            gateway.stop()
            assert finish() == undisturbed[:100]
            assert gateway.process.wait(60) == 0

            pieces = sdk.stream(PROMPT, max_new_tokens=100)
            tokens = list(next(pieces).token_ids)
            tokenizer.stop()
            assert tokens + [token for piece in pieces for token in piece.token_ids] == undisturbed[:100]
            assert tokenizer.process.wait(60) == 0
        assert [service.beats(1).stop().process.wait(60) for service in (second, first, scheduler)] == [0, 0, 0]
        assert not [service for service in host.services if "Traceback" in service.log]


def test_in_systemds_order_each_part_is_ready_without_those_after_it(tiny):
    with fake_host(tiny, served_model_name='"tiny"', replicas=2) as host:
        *_, gateway = (host.start(name).wait_for("READY=1") for name in PARTS)
        assert len(open_stream(gateway, 3)()) == 3


def test_the_sdk_takes_a_config_and_does_not_speak_for_the_service_that_it_runs_in(tiny, tmp_path, monkeypatch):
    (path := tmp_path / "octavo.toml").write_text(f'format = 1\nmodel = "{tiny}"\nfake_workers = true\nmax_length = 64')
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify:
        notify.bind(f"\0{tmp_path.name}{os.getpid()}")
        monkeypatch.setenv("NOTIFY_SOCKET", f"@{tmp_path.name}{os.getpid()}")
        with octavo.serve(config=path, max_length=32) as sdk:
            assert sdk.max_length == 32
        with pytest.raises(BlockingIOError):
            notify.recv(100, socket.MSG_DONTWAIT)


def test_the_kubernetes_example_agrees_with_its_config(tmp_path):
    config_map, deployment, _ = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    (path := tmp_path / "octavo.toml").write_text(config_map["data"]["octavo.toml"])
    settings, pod = parse_settings(Config(path).values), deployment["spec"]["template"]["spec"]
    [container] = pod["containers"]
    pause_s = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] >= pause_s + settings.drain_timeout_s + 15
    assert container["ports"][0]["containerPort"] == settings.port
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    assert (settings.api_key_file, container["args"][1]) == (
        f"{mounts['key']}/api-key",
        f"{mounts['config']}/{path.name}",
    )


def test_the_images_variables_let_triton_find_a_driver_that_gke_has_mounted(tmp_path, monkeypatch):
    driver = pytest.importorskip("triton.backends.nvidia.driver")
    lines = [line for line in (DEPLOY / "Dockerfile").read_text().splitlines() if line.startswith("ENV ")]
    variables = dict(word.split("=") for line in lines for word in line.split()[1:])
    assert "/usr/local/nvidia/bin" in variables["PATH"].split(":")
    (mount := tmp_path / "usr/local/nvidia/lib64").mkdir(parents=True)
    (mount / "libcuda.so.1").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", variables["LD_LIBRARY_PATH"].replace("/usr/", f"{tmp_path}/usr/"))
    monkeypatch.setattr(driver.subprocess, "check_output", lambda _: b"")  # GKE leaves it out of ldconfig's cache
    assert driver.libcuda_dirs.__wrapped__() == [str(mount)]


def test_the_weight_cache_lies_in_the_folder_that_the_sandbox_may_write(tiny):
    with Host(model=f'"{tiny}"', port=0, device='"cpu"', quantize='"int8"') as host:
        host.start("octavo.service").wait_for("READY=1")
        assert len(list(host.root.glob("var/cache/octavo/**/*.weights"))) == 1
    for name in ("octavo.service", FIRST):
        unit = read_unit(name)
        assert unit["CacheDirectory"] == ["octavo"]
        assert "XDG_CACHE_HOME=%C/octavo" in " ".join(unit["Environment"]).split()
