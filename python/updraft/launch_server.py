"""`python -m updraft.launch_server FLAGS` takes the place of `python -m sglang.launch_server FLAGS`."""

import sys

from .__main__ import main

if __name__ == "__main__":
    main(["serve", *sys.argv[1:]])
