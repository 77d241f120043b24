"""The Makefile and its scripts, on a pretend machine whose PATH holds test doubles. Nothing is installed."""

import re
import shutil
import subprocess

import pytest
from harness import ROOT, SMOLLM2

RECORD = 'echo "${0##*/} $*" >> "$HOME/calls"\n'

# `absent` lists the libraries that pkg-config lacks; `lists` says that apt's package lists serve.
APT_GET = """
case " $* " in
*" --simulate "*) [ -e "$HOME/lists" ] ;;
*" update "*) echo update >> "$HOME/calls"; : > "$HOME/lists"; : > "$HOME/stale" ;;
*) echo "install ${*}" >> "$HOME/calls"; [ ! -s "$HOME/stale" ] && : > "$HOME/absent" ;;
esac
"""
PKG_CONFIG = 'read -r absent < "$HOME/absent"; case " $absent " in *" $2 "*) exit 1 ;; esac'
PYTHON = RECORD + '[ "$2" != venv ] || { mkdir -p "$4/bin"; cp "$0" "$4/bin/python"; }'
IDLE_PROGRAMS = ["cc", "cmake", "ctest", "ninja", "openssl", "aarch64-linux-gnu-gcc", "qemu-aarch64"]
IDLE_PROGRAMS += ["mpiexec.hydra", "ip", "pdftoppm", "c++", "chromium"]
REAL_PROGRAMS = ["sh", "make", "env", "xargs", "printf", "true", "mkdir", "cp", "nproc"]


class Machine:
    def __init__(self, home):
        self.home = home
        for folder in ("bin", "build", "tests"):
            (home / folder).mkdir(parents=True)
        for name in ("Makefile", "tools"):
            (home / name).symlink_to(ROOT / name)
        for name in REAL_PROGRAMS:
            (home / "bin" / name).symlink_to(shutil.which(name))
        for name in IDLE_PROGRAMS:
            self.program(name, "")
        for name in ("calls", "absent", "tests/requirements.txt"):
            self.write(name, "")
        self.program("id", "echo 0")
        self.program("uname", "echo x86_64")
        self.program("apt-get", APT_GET)
        self.program("pkg-config", PKG_CONFIG)
        self.program("python3", PYTHON)
        self.program("../build/updraft", """printf '<%s>\\n' "$@" """)

    def write(self, name, text):
        (self.home / name).write_text(text)

    def program(self, name, script):
        self.write(f"bin/{name}", f"#!/bin/sh\n{script}\n")
        (self.home / "bin" / name).chmod(0o755)

    def remove(self, name):
        (self.home / "bin" / name).unlink()

    def make(self, *arguments, succeeds=True):
        self.write("calls", "")
        environment = {"PATH": str(self.home / "bin"), "HOME": str(self.home)}
        result = subprocess.run(
            ["make", "-s", *arguments], cwd=self.home, env=environment, capture_output=True, text=True
        )
        assert (result.returncode == 0) == succeeds, result
        return result

    def calls(self):
        return (self.home / "calls").read_text().splitlines()


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path / "my chéckout")


def test_setup_needs_no_privileges_or_network_when_all_is_present(machine):
    machine.program("id", "echo 1000")
    machine.program("sudo", RECORD)
    assert machine.make("setup").stderr == ""
    assert machine.calls() == []


@pytest.mark.parametrize(
    ("files", "steps"),
    [
        ([], ["update", "install"]),
        (["lists"], ["install"]),
        (["lists", "stale"], ["install", "update", "install"]),
    ],
)
def test_setup_updates_the_package_lists_only_when_it_must(machine, files, steps):
    machine.write("absent", "jansson")
    for name in files:
        machine.write(name, "yes")
    machine.make("setup")
    assert [call.split()[0] for call in machine.calls()] == steps


@pytest.mark.parametrize(
    ("arguments", "packages"),
    [
        (["run"], ["libjansson-dev"]),
        (["setup"], ["libjansson-dev"]),
        (["setup", "FOR=test"], ["libjansson-dev", "libcmocka-dev"]),
        (["test"], ["libjansson-dev", "libcmocka-dev"]),
    ],
)
def test_only_what_is_missing_and_needed_is_installed(machine, arguments, packages):
    machine.write("absent", "jansson cmocka")
    machine.make(*arguments)
    (install,) = [call for call in machine.calls() if call.startswith("install")]
    assert install.split("--no-remove")[1].split() == packages


def test_a_user_installs_through_sudo_or_is_told_the_command(machine):
    machine.program("id", "echo 1000")
    machine.write("absent", "jansson")
    assert "as root: apt-get install libjansson-dev" in machine.make("setup", succeeds=False).stderr
    assert machine.calls() == []
    machine.program("sudo", RECORD + 'exec "$@"')
    machine.make("setup")
    assert any(call.startswith("sudo ") and "libjansson-dev" in call for call in machine.calls())


@pytest.mark.parametrize(
    ("manager", "advice"),
    [
        ("dnf", "dnf install libyaml-devel"),
        ("pacman", "pacman -S libyaml"),
        ("apk", "apk add yaml-dev"),
        ("another", "Missing: yaml-0.1"),
    ],
)
def test_other_distributions_are_told_their_packages(machine, manager, advice):
    machine.remove("apt-get")
    machine.program(manager, RECORD)
    machine.write("absent", "yaml-0.1")
    assert advice in machine.make("run", succeeds=False).stderr
    assert machine.calls() == []
    machine.write("absent", "")
    assert "<serve>" in machine.make("run").stdout


def test_the_tests_go_on_without_the_tools_for_other_processors(machine):
    machine.program("id", "echo 1000")
    machine.remove("qemu-aarch64")
    assert "apt-get install qemu-user" in machine.make("test").stderr
    assert any(call.startswith("python -m pytest") for call in machine.calls())


def test_make_alone_installs_nothing(machine):
    machine.write("absent", "libcurl")
    assert "libcurl4-openssl-dev; run make setup" in machine.make(succeeds=False).stderr
    assert machine.calls() == []


def test_every_library_that_cmake_needs_is_set_up(machine):
    lists = (ROOT / "CMakeLists.txt").read_text() + (ROOT / "tests" / "CMakeLists.txt").read_text()
    libraries = " ".join(re.findall(r"require_libraries\(\w+ ([^)]+)", lists)).split()
    assert "jansson" in libraries
    # One package holds all of libevent's parts, and one libwebp's.
    for library in set(libraries) - {"libevent_core", "libevent_extra", "libwebp"}:
        machine.write("absent", library)
        machine.make("setup", "FOR=test")
        assert any(call.startswith("install") for call in machine.calls()), library


def served(machine, *variables):
    return re.findall("<(.*)>", machine.make("run", *variables).stdout)


def test_run_serves_the_default_model(machine):
    assert served(machine) == ["serve", "--model-path", SMOLLM2, "--port", "30000"]


def test_values_stay_text(machine):
    model = """my 'modèl' "x"; $HOME $(error no) `id` * #1 \\"""
    flags = """--name "a  b" --key '' $HOME $(error no) ; * '{"a": 1}'"""
    words = ["--name", "a  b", "--key", "", "$HOME", "$(error", "no)", ";", "*", '{"a": 1}']
    expected = ["serve", "--model-path", model, "--port", "1; id", *words]
    assert served(machine, f"MODEL={model}", "PORT=1; id", f"ARGS={flags}") == expected


def test_an_open_quote_in_args_is_refused(machine):
    result = machine.make("run", "ARGS=--name it's", succeeds=False)
    assert "ARGS has a quote that is not closed" in result.stderr
    assert result.stdout == ""


def test_the_virtual_environment_is_remade_when_its_requirements_change(machine):
    def installs():
        machine.make("test")
        return any("pip install" in call for call in machine.calls())

    assert installs()
    assert not installs()
    machine.write("tests/requirements.txt", "pytest\n")
    assert installs()


@pytest.mark.parametrize("program", ["cmake", "ctest", "../build/venv/bin/python"])
def test_a_failing_step_fails_make_test(machine, program):
    machine.make("test")
    machine.program(program, "exit 1")
    machine.make("test", succeeds=False)
