"""Virtual environments and copies of the project, made as a user would make them."""

import os
import shutil
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PADDLES = {"3.3.1": "paddlepaddle==3.3.1", "2.6.2": "paddlepaddle-gpu==2.6.2"}
if sys.version_info >= (3, 13):
    del PADDLES["2.6.2"]  # It has no wheel there.
# The oldest setuptools that can package the project and that imports on this Python.
OLD_TO_PACKAGE = "61.2.0" if sys.version_info < (3, 12) else "66.1.0"
AGES = ["old", "new"]
LAYER_SCRIPT = Path(__file__).with_name("run_layer.py")
PATIENCE = 900  # seconds; reached only by a hang


def user_variables(**changes):
    """Ours, less whatever could lead to the checkout, its environment or its cache."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PYTHON", "PADDLE_MOE_", "VIRTUAL_ENV", "GIT_", "XDG_CACHE_HOME"))
    }
    folders = variables["PATH"].split(os.pathsep)
    if sys.prefix != sys.base_prefix:
        folders = [each for each in folders if Path(each) != Path(sys.prefix, "bin")]
    variables |= {"PATH": os.pathsep.join(folders), "CUDA_VISIBLE_DEVICES": "", **changes}
    return {name: str(value) for name, value in variables.items() if value is not None}


def run(*command, check=True, cwd="/", **variables):
    result = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=user_variables(**variables),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert not check or result.returncode == 0, f"{command}\n{result.stdout}\n{result.stderr}"
    return result


def in_parallel(function, keys):
    with ThreadPoolExecutor(len(keys)) as pool:
        return dict(zip(keys, pool.map(function, keys), strict=True))


def project_files():
    """What a commit of the working tree would hold."""
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    return [name for name in listing.stdout.split("\0") if (ROOT / name).is_file()]


def copy_project(folder):
    for name in project_files():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder


def commit_all(folder):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        run("git", *command, cwd=folder, GIT_CONFIG_GLOBAL=os.devnull)


@dataclass(frozen=True)
class Environment:
    folder: Path

    @staticmethod
    def create(folder):
        venv.create(folder, symlinks=True, with_pip=True)
        return Environment(folder)

    def clone(self, folder):
        """A new environment with the same packages. Hard links spare installing Paddle again."""
        folder.mkdir()
        run("cp", "--archive", "--link", self.folder / "lib", folder)
        venv.create(folder, symlinks=True)
        for program in (self.folder / "bin").iterdir():
            if not os.path.lexists(folder / "bin" / program.name):
                os.link(program, folder / "bin" / program.name)
        return Environment(folder)

    @property
    def python(self):
        return self.folder / "bin" / "python"

    @property
    def command(self):
        return self.folder / "bin" / "paddle-moe"

    @property
    def site_packages(self):
        return self.folder / "lib" / f"python3.{sys.version_info.minor}" / "site-packages"

    def pip(self, *arguments, **options):
        return run(self.python, "-m", "pip", "--disable-pip-version-check", *arguments, **options)

    def install(self, *arguments, **options):
        return self.pip("install", "--no-compile", *arguments, **options)

    def install_back_end(self, age):
        old = [f"setuptools=={OLD_TO_PACKAGE}", "wheel"]
        self.install(*(old if age == "old" else ["--upgrade", "setuptools"]))

    def package(self, source, output, *formats):
        """Returns the files made by this environment's setuptools, the wheel first."""
        run(self.python, "-m", "build", "--no-isolation", *formats, "--outdir", output, source)
        return sorted(output.iterdir(), key=lambda path: path.suffix != ".whl")
