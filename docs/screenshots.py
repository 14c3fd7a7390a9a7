"""Export the dashboard's pictures from a real run on local nodes: `python docs/screenshots.py`."""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from clusterctl.cli.dashboard.app import Dashboard
from clusterctl.client.address import HeadAddress

DOCS = Path(__file__).absolute().parent


def clusterctl(words: str) -> None:
    subprocess.run([sys.executable, "-m", "clusterctl", *words.split()], cwd=DOCS.parent / "examples", check=True)


def export(dashboard: Dashboard, name: str) -> None:
    """Save the screen, without the web fonts that the picture would otherwise load."""
    picture = dashboard.export_screenshot(title="clusterctl status --watch", simplify=True)
    picture = picture.replace("<svg ", '<svg xml:space="preserve" ', 1)
    (DOCS / name).write_text(re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL))


async def watch() -> None:
    async with Dashboard(HeadAddress.named()).run_test(size=(132, 38)) as pilot:
        await asyncio.sleep(25)
        export(pilot.app, "dashboard.svg")
        for key in "enter", "enter":
            await pilot.press(key)
            await asyncio.sleep(2)
        export(pilot.app, "dashboard-task.svg")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["CLUSTERCTL_HOME"] = home
        clusterctl("up --nodes 3 -n 2")
        try:
            clusterctl(f"submit --name pi pi.py:estimate 100000 --grid seed=1..200 -o {home}/pi.csv")
            grid = "--grid lr=5,0.002,0.01,0.02 --grid width=16,32,64"
            clusterctl(f"submit --detach --name sweep training.py:fit epochs=300 {grid}")
            clusterctl("submit --detach --name archive -- tar cf /dev/null .")
            asyncio.run(watch())
        finally:
            clusterctl("down --yes --discard")
