"""Follows a page of the manual as a reader would, with the built wheel and outside the checkout."""

import os
import re
import subprocess
import sys
from pathlib import Path

from processes import ROOT

# These need the checkout or a package index. CI itself runs the first two.
SET_UP = re.compile(r"^(make run|make test|pip install) ?.*$", re.MULTILINE)


def install_wheel(folder):
    """Builds into folder/dist, and installs into folder/site. Returns a reader's environment."""
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder / "dist", ROOT]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = folder.glob("dist/*.whl")
    install = ["install", "--no-deps", "--no-index", "--target", folder / "site", wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    programs = os.pathsep.join([str(folder / "site/bin"), os.environ["PATH"]])
    return os.environ | {"PYTHONPATH": str(folder / "site"), "PATH": programs}


def follow(page, environment):
    """Saves each block that starts with a file's name, runs the rest, and returns the output."""
    output = ""
    text = (ROOT / page).read_text("utf-8")
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if name := re.match(r"# (\w+\.(?:yaml|py))\n", code):
            Path(name[1]).write_text(code, "utf-8")
            continue
        programs = {"sh": ["bash", "-ec"], "python": [sys.executable, "-P", "-c"]}
        command = [*programs[language], SET_UP.sub("", code)]
        result = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=280
        )
        assert result.returncode == 0 and "error:" not in result.stderr, code + result.stderr
        output += result.stdout + result.stderr
    return output
