"""Users' text as text: nothing in it may steer a terminal."""

import re

# Control characters, line separators, the marks that reverse the order of a line, and bytes in no encoding.
_STEERING = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(line: str) -> str:
    """With each such character as the escape that JSON has for it, so a line of JSON keeps its meaning."""
    return _STEERING.sub(lambda match: f"\\u{ord(match[0]):04x}", line)
