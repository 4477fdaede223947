"""Builds the bindings and links the library with Paddle's cpp_extension.

The build runs this as a script, since cpp_extension takes over the process:
python _link.py EXTENSION_AS_JSON SYS_PATH...
"""

import sys

if __name__ == "__main__":
    # The caller's path finds the caller's Paddle. It also leaves out this folder, whose modules
    # would shadow setuptools' own.
    sys.path[:] = sys.argv[2:]

import json
import os
import signal
import threading
import zlib  # noqa: F401  See paddle_moe/__init__.py.


def _stop_when_the_caller_dies() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.killpg(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_when_the_caller_dies, daemon=True).start()
    from paddle.utils.cpp_extension import CppExtension, setup

    setup(
        name="paddle_moe_ops",
        ext_modules=CppExtension(**json.loads(sys.argv[1])),
        packages=[],
        script_args=["build_ext", "--force", "--build-lib", "out", "--build-temp", "out"],
    )
