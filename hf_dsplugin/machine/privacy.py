"""Takes out of a library's message what could identify a person, a machine or a network."""

import contextlib
import getpass
import os
import re
import socket

_PATTERNS = {
    "<token>": r"\bhf_[A-Za-z0-9]{20,}",
    "<url>": r"\b\w+://[^\s'\"]+",
    "<path>": r"(?<![\w>])~?/[^\s'\"(),]+",
    "<id>": r"\b[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|(?:(?<=enx)|(?<=wlx))[0-9a-f]{12}",
    "<address>": r"\b\d{1,3}(\.\d{1,3}){3}\b|(?<![\w:])([0-9a-f]{0,4}:){2,7}[0-9a-f]{0,4}(%\w+)?(?![\w:])",
}


def scrub(text: str) -> str:
    for replacement, pattern in _PATTERNS.items():
        text = re.sub(pattern, replacement, text, flags=re.IGNORECASE)
    host = socket.gethostname()
    names = {host.partition(".")[0]: "<host>", os.environ.get("MASTER_ADDR", host).partition(".")[0]: "<host>"}
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    for name in (name for name in names if name and not name.isdecimal()):  # the "10" of 10.0.0.1 is no name
        text = re.sub(rf"(?<![\w<]){re.escape(name)}(\.[\w-]+)*(?!\w)", names[name], text, flags=re.IGNORECASE)
    return re.sub(r"\b[a-z][\w-]*(\.[a-z][\w-]*){2,}\b", "<name>", text)  # another machine's, as far as we can tell
