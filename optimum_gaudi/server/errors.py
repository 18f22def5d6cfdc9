"""Errors in OpenAI's shape."""

from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from ..data.audio.decoders import AudioError
from ..errors import UsageError, first_line
from ..log import logger
from ..printable import printable

SOON = {"retry-after": "1"}
_LONGEST_MESSAGE = 500
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}


class APIError(Exception):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(printable(message[:_LONGEST_MESSAGE]))
        self.param, self.status, self.code, self.headers = param, status, code, headers

    @classmethod
    def of(cls, error: Exception) -> "APIError":
        if isinstance(error, APIError):
            return error
        if isinstance(error, UsageError):
            return cls(str(error), "file" if isinstance(error, AudioError) else None)
        if isinstance(error, HTTPException):
            return cls(error.detail, status=error.status_code, headers=error.headers)
        logger.error("A request failed: %s.", first_line(error), exc_info=error)
        return cls("The server failed. Its log says why.", status=500)

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, self.headers)
