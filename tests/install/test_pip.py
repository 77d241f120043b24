"""The three ways of installing with pip, each into a new environment, from a copy of the checkout."""

import json
import pathlib
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import zipfile

import pytest
from harness import BUILD, ROOT, Server
from install_kit import ENVIRONMENT, GREEDY, HAS_MPI, PROMPT, TOKENS, VERSION, attempt, call, needs, needs_mpi

pytestmark = [
    needs("git"),
    pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is no git checkout"),
]

# What manylinux lets a wheel take from the system, of all that Updraft could want.
SYSTEM_LIBRARIES = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|z|gcc_s))\.so[.\d]*")


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("pip")


@pytest.fixture(scope="module")
def source(work):
    """The working tree, as a repository of one commit."""
    folder = work / "my checkout"
    for name in call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split(
        "\0"
    ):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "--all"], [*identity, "commit", "--message", "Copy"]):
        call("git", *arguments, cwd=folder)
    return folder


def build_variables(work, *cmake_flags):
    """With these, ccache takes a build anywhere under `work` for the checkout's own, and compiles nothing."""
    variables = {"TMPDIR": work, "CCACHE_BASEDIR": work, "CCACHE_NOHASHDIR": 1, "SKBUILD_BUILD_DIR": "build"}
    if shutil.which("ccache"):
        variables |= {"CMAKE_C_COMPILER_LAUNCHER": "ccache", "CMAKE_CUDA_COMPILER_LAUNCHER": "ccache"}
    flags = " ".join([ENVIRONMENT.get("CMAKE_ARGS", ""), *cmake_flags])
    return variables | {"CC": ENVIRONMENT.get("CC", "cc"), "CMAKE_ARGS": flags}


def pip(python, *arguments):
    """This environment's pip, at work on another. That one then holds nothing but what is installed here."""
    return [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", *arguments]


@pytest.fixture(scope="module")
def wheel(source, work):
    """What `make wheel` makes. It alone has the CUDA module, where there is a toolkit."""
    script = [BUILD / "wheel-venv" / "bin" / "python", source / "tools" / "build_wheel.py"]
    call(*script, work / "dist", env=build_variables(work))
    (path,) = work.glob("dist/*.whl")
    return path


@pytest.fixture(scope="module")
def environments(request, source, work):
    """Gives the folder of the environment for one way, which is made once."""
    made = {}

    def environment(way):
        if way not in made:
            folder = work / f"env of {way}"
            call(sys.executable, "-m", "venv", "--without-pip", folder)
            requirement = {"folder": ".", "git": f"git+{source.as_uri()}"}.get(way)
            command = pip(folder / "bin" / "python", requirement or request.getfixturevalue("wheel"))
            call(*command, cwd=source, env=build_variables(work, "-DUPDRAFT_CUDA=OFF"))
            shutil.rmtree(source / "build", ignore_errors=True)
            made[way] = folder
        return made[way]

    return environment


@pytest.fixture(scope="module", params=["folder", "wheel", "git"])
def installed(request, environments):
    return environments(request.param)


def python(environment, code, *arguments):
    """What the code prints, as JSON."""
    return json.loads(call(environment / "bin" / "python", "-c", f"import json, sys\n{code}", *arguments))


def native_folder(environment):
    (folder,) = environment.glob("lib/python*/site-packages/updraft/native")
    return folder


# ---- Every way ----


def test_the_version_is_cmakes_everywhere(installed):
    assert call(installed / "bin" / "updraft", "--version") == f"updraft {VERSION}\n"
    assert call(installed / "bin" / "python", "-m", "updraft", "--version") == f"updraft {VERSION}\n"
    code = "import importlib.metadata as m, updraft\n"
    code += "print(json.dumps([updraft.__version__, m.version('updraft'), updraft.__file__]))"
    *versions, path = python(installed, code)
    assert versions == [VERSION, VERSION] and pathlib.Path(path).is_relative_to(installed)
    assert (native_folder(installed).parent / "py.typed").exists()


def test_the_command_generates(installed, model, text):
    assert call(installed / "bin" / "updraft", "generate", model, "--prompt", PROMPT, *GREEDY) == text


def test_launch_server_serves(installed, model, text, tmp_path):
    command = [
        installed / "bin" / "python",
        "-m",
        "updraft.launch_server",
        "--model-path",
        model,
        "--port",
        "0",
    ]
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(command, stderr=log, env=ENVIRONMENT) as process,
    ):
        try:
            server = Server(process, tmp_path / "log")
            assert server.generate(PROMPT, temperature=0, max_new_tokens=TOKENS)["text"] == text
            with server.open("/", headers={"Accept": "text/html"}) as page:
                assert page.headers.get_content_type() == "text/html" and page.status == 200
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0
        finally:
            process.kill()


ENGINE = f"""
import updraft
engine = updraft.Engine(model_path=sys.argv[1], tp_size=int(sys.argv[2]))
reply = engine.generate({PROMPT!r}, {{"temperature": 0, "max_new_tokens": {TOKENS}}})
engine.shutdown()
print(json.dumps(reply["text"]))
"""


def test_the_engine_generates(installed, model, text):
    assert python(installed, ENGINE, model, 1) == text


@needs_mpi
def test_the_command_and_the_engine_start_ranks(installed, model, text):
    assert (
        call(installed / "bin" / "updraft", "generate", model, "--prompt", PROMPT, *GREEDY, "--tp", 2) == text
    )
    assert python(installed, ENGINE, model, 2) == text


def test_an_op_runs_once_the_extra_is_installed(installed):
    # Were it not installed already, pip would look for this name in the index.
    call(*pip(installed / "bin" / "python", "--no-index", "updraft"))
    call(*pip(installed / "bin" / "python", "updraft[ops]"))
    code = "import numpy, updraft.ops\n"
    code += "probs = numpy.array([[0.5, 0.125, 0.375]], numpy.float32)\n"
    code += "print(json.dumps(updraft.ops.top_k_renorm_prob(probs, 2).tolist()))"
    assert python(installed, code) == [pytest.approx([4 / 7, 0, 3 / 7])]


def test_an_editable_install_finds_what_pip_built(source, work):
    call(sys.executable, "-m", "venv", "--without-pip", "env")
    command = pip(pathlib.Path("env/bin/python").absolute(), "--editable", source)
    call(*command, env=build_variables(work, "-DUPDRAFT_CUDA=OFF"))
    shutil.rmtree(source / "build")
    assert call("env/bin/updraft", "--version") == f"updraft {VERSION}\n"


# ---- The wheel ----


def test_the_wheel_serves_every_python_and_is_stripped(wheel, environments):
    assert re.fullmatch(rf"updraft-{VERSION}-py3-none-(many|musl)linux\S+\.whl", wheel.name)
    for path in native_folder(environments("wheel")).iterdir():
        assert not re.search(r"\.debug_info|\.symtab", call("readelf", "--sections", "--wide", path)), path


@pytest.mark.parametrize("name", ["updraft", "libupdraft.so"])
def test_the_wheel_takes_only_the_c_library_from_the_system(environments, name):
    def outside(way):
        environment = environments(way)
        loaded = re.findall(
            r"(\S+) => (.+?)(?: \(0x\w+\))?$", call("ldd", native_folder(environment) / name), re.M
        )
        names = [
            name for name, path in loaded if not pathlib.Path(path).resolve().is_relative_to(environment)
        ]
        return [name for name in names if not SYSTEM_LIBRARIES.fullmatch(name)]

    assert outside("wheel") == []
    assert "libjansson.so.4" in outside("folder")


def test_the_wheel_has_the_modules_but_not_what_they_load(wheel):
    names = [pathlib.PurePath(name).name for name in zipfile.ZipFile(wheel).namelist()]
    assert "libupdraft_mpi.so" in names or not HAS_MPI
    assert not [name for name in names if re.match("lib(mpi|cuda|cublas|ucp|ucx|hwloc)", name)]


def test_each_bundled_library_has_its_licence(wheel):
    paths = [pathlib.PurePath(name) for name in zipfile.ZipFile(wheel).namelist()]
    libraries = {path.name for path in paths if path.parent.name == "updraft.libs"}
    assert any(name.startswith("libcurl") for name in libraries)
    assert {path.parent.name for path in paths if path.parent.parent.name == "bundled"} == libraries


def test_the_sdist_holds_no_build(wheel):
    """The wheel was built from it."""
    with tarfile.open(wheel.parent / f"updraft-{VERSION}.tar.gz") as sdist:
        tops = {pathlib.PurePath(name).parts[1] for name in sdist.getnames()}
    assert {"CMakeLists.txt", "LICENSE", "src"} <= tops and not {"build", ".git"} & tops


# ---- A machine that lacks something ----


def test_a_missing_library_is_named_with_its_package(source, work, tmp_path):
    hiding = tmp_path / "pkg-config"
    hiding.write_text('#!/bin/sh\ncase "$*" in *yaml-0.1*) exit 1 ;; esac\nexec pkg-config "$@"\n')
    hiding.chmod(0o755)
    call(sys.executable, "-m", "venv", "--without-pip", "env")
    variables = build_variables(work, "-DUPDRAFT_CUDA=OFF") | {
        "PKG_CONFIG": hiding,
        "SKBUILD_BUILD_DIR": tmp_path,
    }
    result = attempt(*pip(tmp_path / "env" / "bin" / "python", source), env=variables)
    assert result.returncode != 0
    assert re.search(r"as root: \S+ \S+ (libyaml(-dev|-devel)?|yaml-dev)\b", result.stdout + result.stderr), (
        result
    )
