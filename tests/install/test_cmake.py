"""`make install`, into a staged tree that is then moved to a path with a space in it."""

import json
import re
import shlex

import pytest
from harness import ROOT
from install_kit import GREEDY, PROMPT, VERSION, attempt, call, needs, needs_mpi

HEADERS = sorted(path.name for path in (ROOT / "include" / "updraft").glob("*.h"))
STRICT = ("-Wall", "-Wextra", "-Werror")


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    top = tmp_path_factory.mktemp("install")
    stage = top / "sta ge"
    # The build is up to date, and another test may be reading it.
    call("make", "--old-file=all", "install", "PREFIX=/opt/up $draft", f"DESTDIR={stage}", cwd=ROOT)
    assert [path.relative_to(stage).as_posix() for path in stage.glob("*/*")] == ["opt/up $draft"]
    return (stage / "opt" / "up $draft").rename(top / "my préfix")


@pytest.fixture(scope="module")
def libdir(prefix):
    (library,) = prefix.rglob("libupdraft.so")
    return library.parent


@pytest.fixture(scope="module")
def examples(prefix):
    return prefix / "share" / "doc" / "updraft" / "examples"


def pkg_config(libdir, *arguments):
    return call("pkg-config", *arguments, "updraft", env={"PKG_CONFIG_PATH": libdir / "pkgconfig"})


def test_the_program_runs(prefix, model, text):
    assert call(prefix / "bin" / "updraft", "--version") == f"updraft {VERSION}\n"
    assert call(prefix / "bin" / "updraft", "generate", model, "--prompt", PROMPT, *GREEDY) == text


@needs_mpi
def test_the_program_finds_its_ranks(prefix, model, text):
    assert call(prefix / "bin" / "updraft", "generate", model, "--prompt", PROMPT, *GREEDY, "--tp", 2) == text


@needs_mpi
def test_the_library_finds_its_ranks(libdir, examples, model, text, tmp_path):
    source = (examples / "generate.c").read_text()
    assert '"log-level", "warning"' in source
    (tmp_path / "ranks.c").write_text(source.replace('"log-level", "warning"', '"tp-size", "2"'))
    call("sh", "-c", f"cc ranks.c {pkg_config(libdir, '--cflags', '--libs')}".strip())
    result = attempt("./a.out", model, PROMPT, env={"LD_LIBRARY_PATH": libdir})
    assert result.stdout == text + "\n" and "2 ranks have joined" in result.stderr, result


def test_the_library_is_versioned(libdir):
    assert (libdir / "libupdraft.so").resolve().name == f"libupdraft.so.{VERSION}"
    assert "soname: [libupdraft.so.0]" in call("readelf", "--dynamic", libdir / "libupdraft.so.0")
    assert pkg_config(libdir, "--modversion") == VERSION + "\n"


def test_the_library_exports_what_the_headers_declare_and_nothing_else(prefix, libdir):
    source = "".join(f"#include <updraft/{name}>\n" for name in HEADERS)
    code = call("cc", "-E", "-P", "-I", prefix / "include", "-", input=source.encode())
    declared = set(re.findall(r"\b(ud_\w+)\((?!\*)", code))
    symbols = call("nm", "--dynamic", "--defined-only", libdir / "libupdraft.so")
    assert "ud_generate" in declared
    assert {line.split()[-1] for line in symbols.splitlines()} == declared


def test_no_text_file_names_the_checkout_or_the_prefix(prefix):
    found = attempt(
        "grep", "-rIlF", "-e", f"{ROOT}/", "-e", "up $draft", "-e", "/usr/local/", *prefix.glob("lib*")
    )
    assert (found.returncode, found.stdout) == (1, "")


@pytest.mark.parametrize("header", HEADERS)
@pytest.mark.parametrize("compiler", ["cc -x c -std=c11 -pedantic", "c++ -x c++ -std=c++17"])
def test_each_header_compiles_alone(prefix, header, compiler):
    """With its initializers, which only their use would show to be wrong."""
    initializers = re.findall(
        r"#define (UD_\w+)_INIT\b", (prefix / "include" / "updraft" / header).read_text()
    )
    source = f"#include <updraft/{header}>\n"
    source += "".join(f"{name.lower()} a_{name} = {name}_INIT;\n" for name in initializers)
    flags = [*STRICT, "-Wno-missing-field-initializers", "-fsyntax-only", "-I", prefix / "include"]
    call(*compiler.split(), *flags, "-", input=source.encode())


def test_a_cpp_program_links(libdir, tmp_path):
    source = "#include <updraft/updraft.h>\n#include <cstdio>\nint main() { std::puts(ud_version()); }\n"
    (tmp_path / "main.cpp").write_text(source)
    call("sh", "-c", f"c++ main.cpp {pkg_config(libdir, '--cflags', '--libs')}".strip())
    assert call("./a.out", env={"LD_LIBRARY_PATH": libdir}) == VERSION + "\n"


def test_the_example_builds_through_pkg_config(libdir, examples, model, text):
    command = shlex.join(["cc", "-std=c11", *STRICT, str(examples / "generate.c")])
    call("sh", "-c", f"{command} {pkg_config(libdir, '--cflags', '--libs')}".strip())
    assert call("./a.out", model, PROMPT, env={"LD_LIBRARY_PATH": libdir}) == text + "\n"
    result = attempt("./a.out", "./absent", PROMPT, env={"LD_LIBRARY_PATH": libdir})
    assert result.returncode == 1 and "absent" in result.stderr


def test_the_examples_build_through_find_package(prefix, examples, model, text):
    call("cmake", "-G", "Ninja", "-S", examples, "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    call("cmake", "--build", "build")
    assert call("build/generate", model, PROMPT) == text + "\n"
    assert call("build/experts").startswith("1.097 0.440")


def test_find_package_refuses_a_later_version(prefix, tmp_path):
    lists = "cmake_minimum_required(VERSION 3.16)\nproject(x NONE)\nfind_package(updraft 99 REQUIRED)\n"
    (tmp_path / "CMakeLists.txt").write_text(lists)
    result = attempt("cmake", "-G", "Ninja", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", ".")
    assert result.returncode != 0 and f"version: {VERSION}" in result.stderr


@needs("man")
def test_man_finds_the_page_and_has_no_warning(prefix):
    environment = {"MANPATH": prefix / "share" / "man", "MANWIDTH": 80, "LC_ALL": "C.UTF-8"}
    warnings = ["--warnings=w"] if "--warnings" in attempt("man", "--help").stdout else []
    result = attempt("man", *warnings, "updraft", env=environment)
    assert (result.returncode, result.stderr) == (0, "")
    assert "--tp-size, --tp, --tensor-parallel-size N" in result.stdout


@pytest.mark.parametrize(
    ("shell", "path"),
    [
        ("bash", "bash-completion/completions/updraft.bash"),
        ("zsh", "zsh/site-functions/_updraft"),
        ("fish", "fish/vendor_completions.d/updraft.fish"),
    ],
)
def test_each_shell_has_its_completion(prefix, shell, path):
    assert (prefix / "share" / path).read_text() == call(prefix / "bin" / "updraft", "completion", shell)


def test_the_dashboard_is_installed(prefix):
    assert json.loads((prefix / "share" / "updraft" / "grafana.json").read_text())["panels"]
