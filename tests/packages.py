"""Small packages, an index of them that needs no network, and a user's virtual environment to install them in."""

import base64
import functools
import hashlib
import os
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

from uv import find_uv_bin

from clusterctl.environments.distributions import Distributions
from clusterctl.environments.installations import Installation, interpreter_at, this_interpreter


def wheel(folder, name, version="1.0", files=None, requires=(), scripts=(), tag="py3-none-any"):
    """Write a wheel. By default it has one module, whose `version()` gives the version."""
    info = f"{name}-{version}.dist-info"
    files = dict(files or {f"{name}.py": f"def version(): return {version!r}\ndef main(): print(version())\n"})
    headers = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    files[f"{info}/METADATA"] = "\n".join([*headers, *(f"Requires-Dist: {each}" for each in requires)]) + "\n"
    files[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n"
    if scripts:
        files[f"{info}/entry_points.txt"] = "\n".join(["[console_scripts]", *scripts]) + "\n"
    folder.mkdir(parents=True, exist_ok=True)
    path, rows = folder / f"{name}-{version}-{tag}.whl", []
    with zipfile.ZipFile(path, "w") as archive:
        for member, content in files.items():
            data = content if isinstance(content, bytes) else content.encode()
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
            rows.append(f"{member},sha256={digest},{len(data)}\n")
            archive.writestr(member, data)
        archive.writestr(f"{info}/RECORD", "".join([*rows, f"{info}/RECORD,,\n"]))
    return path


def offline(index):
    """The variables under which pip, and so clusterctl, knows of no packages but those in that folder."""
    index.mkdir(parents=True, exist_ok=True)
    settings = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(index)}
    return settings | {"UV_OFFLINE": "1", "UV_NO_CONFIG": "1", "UV_CACHE_DIR": str(index.with_name("uv-cache"))}


@functools.cache
def _tools(parent):
    """Link to clusterctl's own packages alone, since a job is given all that its submitter has."""
    folder, installed = Path(tempfile.mkdtemp(dir=parent), "site-packages"), Distributions(Installation(sys.path))
    folder.mkdir()
    (folder / "bin").mkdir()
    (folder / "bin/uv").symlink_to(find_uv_bin())
    names = ["clusterctl"]
    for each in (installed[name] for name in names):
        names += sorted(set(each.contents(this_interpreter().platform).requires) & installed.keys() - set(names))
        for top in (top for top in each.top_names() if "/" not in top and top != "__pycache__"):
            (folder / top).symlink_to(f"{each.site}/{top}")
    return folder


class Venv:
    """A virtual environment, with an index beside it. With `tools`, it also has clusterctl and what that requires."""

    def __init__(self, folder: Path, tools=True, prefix=None):
        self.prefix, self.index = prefix or folder / "venv", folder / "index"
        venv.create(self.prefix, symlinks=True)
        self.python = self.prefix / "bin/python"
        self.site = self.prefix / "lib/python{}.{}/site-packages".format(*sys.version_info)
        self.variables = offline(self.index) | {"PATH": f"{self.prefix}/bin:{os.environ['PATH']}"}
        if tools:
            (self.site / "tools.pth").write_text(f"import site; site.addsitedir({str(_tools(folder.parent))!r})\n")

    def install(self, name, version="1.0", **details):
        """Publish a package in the index, and install it from there."""
        wheel(self.index, name, version, **details)
        options = "-q --no-deps --no-index --no-cache --link-mode=copy".split()
        command = [find_uv_bin(), "pip", "install", *options, "-f", self.index]
        subprocess.run([*command, "-p", self.python, f"{name}=={version}"], env=os.environ | self.variables, check=True)

    def install_editable(self, name, project, hook, **details):
        """Install a project as its build backend would, with these files to lead to its code."""
        self.install(name, files=hook, **details)
        origin = f'{{"url": "{project.as_uri()}", "dir_info": {{"editable": true}}}}'
        (self.site / f"{name}-1.0.dist-info/direct_url.json").write_text(origin)

    def interpreter(self):
        return interpreter_at(str(self.python))
