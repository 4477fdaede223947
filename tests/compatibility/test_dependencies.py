"""What pyproject.toml declares. `make test-oldest` runs the tests with those versions."""

import re

from support import ROOT


def test_every_dependency_has_a_lower_bound():
    text = (ROOT / "pyproject.toml").read_text()
    lists = text[text.index("\ndependencies = [") : text.index("[project.scripts]")]
    names = [name for name in re.findall(r'"(.+?)"', lists) if not name.startswith("paddle-moe[")]
    assert "safetensors" in " ".join(names)
    assert [name for name in names if not re.match(r"[\w-]+[>=]=\d", name)] == []
