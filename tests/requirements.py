"""`python -m tests.requirements oldest|newest`: what to install for one of the shorter test runs."""

import re
import sys
import tomllib
from pathlib import Path

NOT_RUN = r"distributed|fastapi|import-linter|mypy|playwright|pydantic-ai|ruff|types-|.*-stubs"
"""Neither run needs these, which are slow to install, and slower to match with old releases."""
FOR_SERVERS = r"aiobotocore|moto|psycopg|sqlalchemy"


def requirements(which):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    tools = [each for each in extras.pop("dev") if not re.match(NOT_RUN, each)]
    if which == "newest":
        return [each for each in tools if not re.match(FOR_SERVERS, each)]
    bounded = [*project["dependencies"], *(each for extra in extras.values() for each in extra)]
    assert all(">=" in each for each in bounded), "every dependency needs a lower bound"
    # The last boto3 that the oldest aiobotocore can live with. Otherwise pip tries hundreds.
    return [*(each.replace(">=", "==", 1) for each in bounded), *tools, "boto3<=1.35.16"]


if __name__ == "__main__":
    print(*requirements(sys.argv[1]), sep="\n")
