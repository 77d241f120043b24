"""`python -m updraft`, and the `updraft` command that pip installs."""

import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from ._library import native_folder


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Replaces this process with the program, so that its id, signals and exit status are the program's."""
    program = native_folder() / "updraft"
    # Python ignores these two, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(program, [str(program), *(sys.argv[1:] if arguments is None else arguments)])
    except OSError as error:
        sys.exit(
            f"updraft: cannot run {program}: {error.strerror}; "
            "install the package with pip, or run make in the checkout"
        )


if __name__ == "__main__":
    main()
