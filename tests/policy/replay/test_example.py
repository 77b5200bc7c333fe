import shutil
import subprocess
import sys

from support.world import ROOT


def test_the_docs_example_passes_until_its_tool_changes(world):
    shutil.copytree(ROOT / "examples/replay", world.project, dirs_exist_ok=True)
    (world.bin / "relay").symlink_to(world.relay)
    test, app = (world.project / name for name in ("test_app.py", "app.py"))
    assert test.read_text().partition("\n\n\n")[2] in (ROOT / "docs/replay.md").read_text()

    def run():
        argv = [sys.executable, "-m", "pytest", "-q"]
        return subprocess.run(argv, cwd=world.project, env=world.env, capture_output=True, text=True).stdout

    assert "1 passed" in run()
    app.write_text(app.read_text().replace('"kettle": 3', '"kettle": 2'))
    assert "stock gave another result" in run()
