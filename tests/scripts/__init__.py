"""Scripts such as users write, for the tests that start real launchers."""

import json
import os


def report(**facts):
    """In one write, so that the ranks' lines don't mix."""
    os.write(1, json.dumps({"rank": int(os.environ.get("RANK", 0)), **facts}).encode() + b"\n")
