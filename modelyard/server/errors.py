"""Every failure, as a status and a body in OpenAI's shape."""

import logging
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.responses import Response

from modelyard.errors import ConfigError, InputError, ModelyardError, PipelineError

MAX_MESSAGE = 1000  # characters: a message may quote what the client sent

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ASIDE = re.compile(r"<\w+>|\[key]")  # what pydantic adds to a path: the tag of a union's member, or a mark for a key
_log = logging.getLogger("modelyard.server")


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: Problem


class ApiError(HTTPException):
    """`param` is the request's parameter that is at fault."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status, message, headers)
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        quotable = message[:MAX_MESSAGE].encode(errors="replace").decode()
        self.body = ErrorBody(error=Problem(message=quotable, type=kind, param=param, code=code))

    def response(self) -> Response:
        return Response(self.body.model_dump_json(), self.status_code, self.headers, "application/json")


def over_limit(what: str, limit: float, name: str, param: str | None = None, *, status: int = 400) -> ApiError:
    message = f"{what}, and this server's limit is {limit:,.10g} (--limit {name})."
    return ApiError(message, param, status=status, code="limit_exceeded")


def explain(error: Exception) -> ApiError:
    """What the client is told. A failure that is not its own is only logged, since it may name the server's files."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.detail, status=error.status_code, headers=error.headers)
    if isinstance(error, RequestValidationError):
        return _invalid(error.errors()[0])
    if isinstance(error, ConfigError | InputError):
        return ApiError(str(error))
    if _log.isEnabledFor(logging.DEBUG):
        _log.error("A request failed.", exc_info=error)
    else:
        _log.error("A request failed.\n%s", _discreet_trace(error))
    return ApiError("The server failed while it ran this request. Its log has the cause.", status=500)


@contextmanager
def naming(inputs: str, options: str | None = None) -> Iterator[None]:
    """Name the parameters that a pipeline's input and its options came from."""
    try:
        yield
    except (ConfigError, InputError) as error:
        raise ApiError(str(error), inputs if isinstance(error, InputError) else options) from error


def _discreet_trace(error: BaseException) -> str:
    """A traceback with its causes, without the messages that may quote what a client sent."""
    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    return "\nIt came from:\n".join(
        f"{''.join(traceback.format_tb(each.__traceback__))}{type(each).__name__}: {_discreet_message(each)}"
        for each in chain
    )


def _discreet_message(error: BaseException) -> str:
    quotes = isinstance(error, ConfigError | InputError) or (isinstance(error, PipelineError) and error.__cause__)
    if isinstance(error, ModelyardError | MemoryError) and not quotes:
        return str(error)
    return "(its message is logged only at the level debug)"


def _invalid(problem: Mapping[str, Any]) -> ApiError:
    steps = [step for step in problem["loc"][1:] if not _ASIDE.fullmatch(str(step))]
    path = [*steps, *filter(None, [problem.get("ctx", {}).get("parameter")])]
    if not path:
        return ApiError("The body must be a JSON object, sent with Content-Type: application/json.")
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")
    if problem["type"] in ("missing", "absent"):
        return ApiError(f"'{param}' is missing.", param, code="missing_required_parameter")
    if problem["type"] == "unsupported_parameter":
        return ApiError(f"'{param}' {problem['msg']}", param, code="unsupported_parameter")
    return ApiError(f"'{param}': {problem['msg'].removeprefix('Value error, ')}.", param, code="invalid_value")
