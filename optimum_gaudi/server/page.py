"""The page at `/`, for trying the server."""

import base64
import hashlib
import re
from importlib.resources import files

from starlette.responses import HTMLResponse

_HTML = files(__package__).joinpath("page.html").read_text(encoding="utf-8")


def _hash_of(tag: str) -> str:
    (content,) = re.findall(rf"<{tag}>(.*?)</{tag}>", _HTML, re.DOTALL)
    return f"'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"


# Nothing but its own script can run, and that can reach no other host. The microphone's worklet is a blob.
_POLICY = (
    f"default-src 'none'; script-src {_hash_of('script')} blob:; style-src {_hash_of('style')}; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


async def page() -> HTMLResponse:
    return HTMLResponse(_HTML, headers={"content-security-policy": _POLICY, "cache-control": "no-cache"})
