"""The official BIDS validator, run without network access."""

import json
import os
import subprocess
from importlib.resources import files

from deno import find_deno_bin


def get_validator_errors(dataset):
    """Return the code and the location of each error that the validator finds in `dataset`."""
    bundle = files("bids_validator_deno") / "bids-validator.js"
    # The package's own launcher also grants --allow-net.
    command = [find_deno_bin(), "run", "--allow-read", "--allow-env", bundle, dataset, "--json"]
    environment = os.environ | {"DENO_NO_UPDATE_CHECK": "1"}
    process = subprocess.run(command, capture_output=True, env=environment, check=False)
    assert process.stdout, process.stderr.decode()
    issues = json.loads(process.stdout)["issues"]["issues"]
    return [
        (issue["code"], issue.get("location")) for issue in issues if issue["severity"] == "error"
    ]
