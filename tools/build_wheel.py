"""Makes an sdist, and from it a wheel that holds the libraries it needs, with their licences.

    python tools/build_wheel.py FOLDER

Run it with a Python that has packaging/requirements.txt. CMAKE_ARGS holds more flags for CMake.
"""

import argparse
import hashlib
import os
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).resolve().parents[1]

# These must be the machine's own: libmpi goes with its mpiexec, and the others with its driver.
NEVER_BUNDLED = ["libmpi*", "libcuda.so*", "libcublas*"]


def run(module: str, *arguments: str | pathlib.Path, work: pathlib.Path) -> None:
    environment = os.environ | {
        "PATH": os.pathsep.join([str(pathlib.Path(sys.executable).parent), os.environ["PATH"]]),  # patchelf
        # To ccache, a build in a temporary folder then looks like the checkout's own.
        "TMPDIR": str(work),
        "CCACHE_BASEDIR": str(work),
        "CCACHE_NOHASHDIR": "1",
        "SKBUILD_BUILD_DIR": "build",
    }
    if subprocess.run([sys.executable, "-m", module, *arguments], env=environment).returncode:
        sys.exit(f"No wheel was made, since {module} failed")


def licence_files(package: str) -> list[pathlib.Path]:
    """What Debian, or a distribution in Fedora's manner, keeps for one of its packages."""
    notice = pathlib.Path("/usr/share/doc", package, "copyright")
    if not notice.is_file():
        return [path for path in pathlib.Path("/usr/share/licenses", package).rglob("*") if path.is_file()]
    # Debian's notice only points to the common licences.
    cited = re.findall(r"/usr/share/common-licenses/[\w.-]*\w", notice.read_text(errors="replace"))
    return [notice, *(path for path in map(pathlib.Path, sorted(set(cited))) if path.is_file())]


def ask(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout if shutil.which(command[0]) else ""


def package_of(copy: pathlib.Path) -> str | None:
    """The package that a bundled library came from. auditwheel has put the original's hash into its name."""
    parts = re.fullmatch(r"([^.]+)-([0-9a-f]{8})(\..+)", copy.name)
    if not parts:
        return None
    name = parts[1] + parts[3]
    listing = ask("dpkg-query", "--search", f"*/{name}")
    listing += ask(
        "rpm", "--query", "--file", "--queryformat", f"%{{NAME}}: /usr/lib64/{name}\n", f"/usr/lib64/{name}"
    )
    for package, path in re.findall(r"^([^:\s]+)\S*: (/.+)$", listing, re.MULTILINE):
        original = pathlib.Path(path)
        if original.is_file() and hashlib.sha256(original.read_bytes()).hexdigest().startswith(parts[2]):
            return str(package)
    return None


def add_licences(tree: pathlib.Path) -> None:
    (metadata,) = tree.glob("*.dist-info")
    for library in sorted(tree.glob("*.libs/*")):
        package = package_of(library)
        files = licence_files(package) if package else []
        if not files:
            print(
                f"Warning: {library.name} has no licence in the wheel; add it before you pass that on",
                file=sys.stderr,
            )
        for path in files:
            folder = metadata / "licenses" / "bundled" / library.name
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / path.name)


def build(output: pathlib.Path, work: pathlib.Path) -> list[pathlib.Path]:
    run("build", "--outdir", work / "plain", ROOT, work=work)
    exclusions = [f"--exclude={pattern}" for pattern in NEVER_BUNDLED]
    run("auditwheel", "repair", *exclusions, "--wheel-dir", work, *work.glob("plain/*.whl"), work=work)
    run("wheel", "unpack", "--dest", work / "unpacked", *work.glob("*.whl"), work=work)
    (tree,) = (work / "unpacked").iterdir()
    add_licences(tree)
    (work / "packed").mkdir()
    run("wheel", "pack", "--dest-dir", work / "packed", tree, work=work)

    output.mkdir(parents=True, exist_ok=True)
    made = [*work.glob("plain/*.tar.gz"), *work.glob("packed/*.whl")]
    return [pathlib.Path(shutil.copy(path, output)) for path in made]


def main() -> None:
    parser = argparse.ArgumentParser(description="Make an sdist and a self-contained wheel.")
    parser.add_argument("folder", type=pathlib.Path, help="where the two files go")
    output = parser.parse_args().folder
    with tempfile.TemporaryDirectory() as work:
        for path in build(output, pathlib.Path(work).resolve()):
            print(f"Made {path} ({path.stat().st_size / 1e6:.1f} MB)")


if __name__ == "__main__":
    main()
