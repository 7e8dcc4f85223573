"""Stands in for `sky launch` and `sky down`. Its "machine" is the folder $BOX, which the tests' sshd also serves."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

box, arguments = Path(os.environ["BOX"]), sys.argv[1:]
with Path(os.environ["SKY_CALLS"]).open("a") as calls:
    print(*arguments, file=calls)

if arguments[0] == "down":
    # The real command exits 0 either way.
    print(f"Terminating cluster {arguments[-1]}...{'failed' if 'b200' in arguments[-1] else 'done'}.")
elif "b200" in arguments[-1]:
    sys.exit("ResourcesUnavailableError: Failed to provision all possible launchable resources.")
else:
    task = yaml.safe_load(Path(arguments[-1]).read_text())
    for there, here in task["file_mounts"].items():
        shutil.copytree(here, box / there.removeprefix("~/"))
    env = {name: value for name, value in os.environ.items() if name != "HF_TOKEN" or name in task["secrets"]}
    subprocess.Popen(["bash", "-c", task["run"]], env=env | {"HOME": str(box)}, start_new_session=True)
