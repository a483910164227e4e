"""`python -m toolcall_proxy` is the command `toolcall-proxy`."""

import sys

from toolcall_proxy.cli.main import main

if __name__ == "__main__":  # A validation process imports this module again, under another name.
    sys.exit(main())
