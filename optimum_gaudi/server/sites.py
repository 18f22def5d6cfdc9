"""Keeping other sites' web pages out. A browser lets any page post a form to this machine, also to loopback."""

import re
from fnmatch import fnmatchcase

from starlette.datastructures import Headers

from .errors import APIError
from .settings import Settings

# No site can own these: an address, or a name that is local. nginx sends its upstream's, which has no dot.
_THIS_MACHINE = re.compile(r"[\d.]+|\[[\da-f:.]+\]|(.*\.)?localhost")


def check_host(headers: Headers, settings: Settings) -> None:
    """A page whose own name has been pointed at this machine passes for same-site, but still sends that name."""
    name, allowed = _name_in(headers), (settings.host, *settings.allowed_hosts)
    if "." in name and not _THIS_MACHINE.fullmatch(name) and not any(fnmatchcase(name, a.lower()) for a in allowed):
        message = (
            f"This server has no key, and does not answer as {name[:100]!a}. Start it with a key, or --allowed_hosts."
        )
        raise APIError(message, status=403)


def check_origin(headers: Headers, settings: Settings) -> None:
    """Only browsers send these headers, and a page cannot change them."""
    if (origin := headers.get("origin")) is None and headers.get("sec-fetch-site") not in ("cross-site", "same-site"):
        return
    name, allowed = _name_in(headers), (each.lower() for each in settings.allowed_hosts if each != "*")
    is_trusted = _THIS_MACHINE.fullmatch(name) or any(fnmatchcase(name, each) for each in allowed)
    is_own = is_trusted and origin in [f"{scheme}://{headers.get('host')}" for scheme in ("http", "https")]
    if not is_own and {"*", origin}.isdisjoint(settings.origins):
        raise APIError("Pages of other sites may not use this server. Start it with --allowed_origins.", status=403)


def _name_in(headers: Headers) -> str:
    return re.sub(r":\d*$", "", headers.get("host", "")).lower().removesuffix(".")
