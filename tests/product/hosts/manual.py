"""Following a page of the manual as its reader does."""

import os
import re
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parents[3] / "docs"


def with_programs(site):
    """Put this environment's programs on the PATH, as activating it does."""
    path = os.pathsep.join([os.path.dirname(sys.executable), site.environment["PATH"]])
    site.environment = site.environment | {"PATH": path}
    return site


def bash(site, script):
    command = ["bash", "-e", "-c", script]
    done = subprocess.run(command, cwd=site.folder, env=site.environment, capture_output=True, text=True, input="")
    assert not done.returncode, done.stdout + done.stderr
    return done.stdout + done.stderr


def follow(site, page, heading=None):
    """Write the files that a page or one of its sections shows, and give its commands, for the site's hosts."""
    text = (DOCS / page).read_text()
    if heading:
        text = text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    commands = ""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "sh":
            commands += block
        elif block.startswith("# "):
            (site.folder / block.split()[1]).write_text(block)
    options = f"--ssh-config {site.hosts.config}"
    commands = commands.replace("lab1 lab2 lab3", f"{options} {' '.join(site.names)}")
    return commands.replace("lab1,lab2,lab3", f"{','.join(site.names)} {options}")
