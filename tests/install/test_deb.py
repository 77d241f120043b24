"""The Debian packages. They are unpacked and inspected, and never installed on this machine."""

import re

import pytest
from harness import BUILD
from install_kit import GREEDY, PROMPT, VERSION, attempt, call, needs, needs_mpi

pytestmark = [needs("dpkg-shlibdeps"), needs("file")]


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deb")
    call("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", folder, umask=0o077)
    return {path.name.split("_")[0]: path for path in folder.glob("*.deb")}


@pytest.fixture(scope="module")
def root(packages, tmp_path_factory):
    folder = tmp_path_factory.mktemp("root")
    for package in packages.values():
        call("dpkg-deb", "--extract", package, folder)
    return folder


def dependencies(package):
    return {row.split()[0] for row in call("dpkg-deb", "--field", package, "Depends").split(",")}


def test_the_server_depends_on_its_libraries_and_on_no_module(packages):
    assert call("dpkg-deb", "--field", packages["updraft"], "Version") == VERSION + "\n"
    names = dependencies(packages["updraft"])
    for stem in ("libc6", "libcurl", "libevent", "libjansson", "libpcre2", "libssl", "libwebp"):
        assert any(name.startswith(stem) for name in names), names
    assert not [name for name in names if re.search("mpi|cuda|cublas|-dev", name)]


@needs_mpi
def test_the_mpi_package_brings_mpich_and_gives_ranks(packages, root, model, text):
    assert {"updraft", "mpich"} < dependencies(packages["updraft-mpi"])
    assert call(root / "usr/bin/updraft", "generate", model, "--prompt", PROMPT, *GREEDY, "--tp", 2) == text


def test_the_config_file_is_kept_on_upgrade_and_private(packages):
    assert call("dpkg-deb", "--info", packages["updraft"], "conffiles") == "/etc/updraft/config.yaml\n"
    listing = call("dpkg-deb", "--contents", packages["updraft"])
    assert re.search(r"^-rw------- root/root .* \./etc/updraft/config\.yaml$", listing, re.MULTILINE)


def test_an_unconfigured_service_says_what_it_lacks_and_is_not_restarted(root):
    result = attempt(root / "usr/bin/updraft", "serve", "--config", root / "etc/updraft/config.yaml")
    assert "model-path" in result.stderr
    unit = (root / "lib/systemd/system/updraft.service").read_text()
    assert f"\nRestartPreventExitStatus={result.returncode}\n" in unit


def test_each_line_of_the_config_file_works_once_it_is_uncommented(root, model, text, tmp_path):
    config = re.sub(r"(?m)^#(?=\w)", "", (root / "etc/updraft/config.yaml").read_text())
    (tmp_path / "config.yaml").write_text(config.replace("api-key:", "api-key: secret"))
    command = [root / "usr/bin/updraft", "generate", model, "--config", "config.yaml"]
    assert call(*command, "--prompt", PROMPT, *GREEDY) == text


@needs("systemd-analyze")
def test_systemd_accepts_the_unit(root, tmp_path):
    unit = (root / "lib/systemd/system/updraft.service").read_text()
    (tmp_path / "updraft.service").write_text(unit.replace("ExecStart=", f"ExecStart={root}"))
    result = attempt("systemd-analyze", "verify", "--man=no", "./updraft.service")
    assert result.returncode == 0 and "updraft" not in result.stdout + result.stderr, result


@needs("lintian")
def test_lintian_has_no_error_or_warning(packages):
    call("lintian", "--fail-on", "error,warning", *packages.values())
