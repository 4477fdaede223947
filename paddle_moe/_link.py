"""Builds the bindings and links the library with Paddle's cpp_extension.

build.py runs this as a script, since cpp_extension takes over the process: python _link.py JSON
"""

import json
import sys
import zlib  # noqa: F401  See __init__.py.

if __name__ == "__main__":
    del sys.path[0]  # this folder, whose modules would shadow setuptools' own
    from paddle.utils.cpp_extension import CppExtension, setup

    setup(
        name="paddle_moe_ops",
        ext_modules=CppExtension(**json.loads(sys.argv[1])),
        packages=[],
        script_args=["build_ext", "--force", "--build-lib", "out", "--build-temp", "out"],
    )
