"""The manual's example runs as a user's own test file."""

import re
import subprocess
import sys
from pathlib import Path

from support.plans_config import write_setup

PAGE = Path(__file__).parents[1] / "docs/how-to/pytest.md"


def test_the_fixture_finds_files_beside_the_test(tmp_path):
    (directory := tmp_path / "limits").mkdir()
    write_setup(directory)
    (directory / "test_limits.py").write_text(re.search(r"(?s)```python\n(.*?)```", PAGE.read_text())[1])
    command = [sys.executable, "-m", "pytest", "-k", "meets"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert "1 passed" in process.stdout, process.stdout
