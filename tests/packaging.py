"""`python -m tests.packaging PYTHON`: a wheel and a git install each run the warehouse outside the checkout."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
NEEDS_AN_EXTRA = {
    "swf": ["-c", "import asyncflow.swf"],
    "otel": ["-c", "import asyncflow.otel"],
    "dashboard": ["-c", "import asyncflow.dashboard"],
    "postgres": ["-c", "import asyncflow; asyncflow.Client('postgresql://127.0.0.1/none')"],
}


def check(python, source, folder):
    def run(*command, **options):
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, **options)

    def succeed(*command):
        done = run(*command)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    succeed(python, "-m", "venv", "--clear", "venv")
    installed = folder / "venv/bin/python"
    succeed(installed, "-m", "pip", "install", "--quiet", source)
    assert "manifest" in succeed(installed, "warehouse.py").lower()
    assert "worker" in succeed(folder / "venv/bin/asyncflow", "--help")
    assert list(folder.glob("venv/lib/*/site-packages/asyncflow/py.typed"))
    assert list(folder.glob("venv/lib/*/site-packages/asyncflow/dashboard/**/*.js"))
    for extra, arguments in NEEDS_AN_EXTRA.items():
        assert f"[{extra}]" in run(installed, *arguments).stderr, f"nothing says how to install {extra}"
    print(f"{succeed(installed, '-V').strip()} ran the warehouse from {source}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(ROOT / "examples/warehouse.py", folder)
        subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, ROOT], check=True)
        for source in (str(next(folder.glob("*.whl"))), f"git+{ROOT.as_uri()}"):
            check(sys.argv[1], source, folder)
