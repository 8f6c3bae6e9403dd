"""Which route carries which request. The server and schemas/openapi.json are both made from this table."""

from typing import NamedTuple

from broker.messages import requests
from broker.messages.states import Code

PREFIX = "/v1"


class Route(NamedTuple):
    """The request's fields come from the path, and from the query string of a GET or else the body."""

    method: str
    path: str
    request: type[requests.Base]
    body_field: str | None = None
    """The one field that the whole body is the value of. Without it, the body is an object of fields."""


ROUTES = (
    Route("PUT", "/jobs/{job_id}", requests.Submit, body_field="job"),
    Route("GET", "/jobs", requests.List),
    Route("GET", "/jobs/{job_id}", requests.Get),
    Route("POST", "/jobs/{job_id}/cancel", requests.Cancel),
    Route("POST", "/jobs/{job_id}/hold", requests.Hold),
    Route("POST", "/jobs/{job_id}/release", requests.Release),
    Route("POST", "/jobs/{job_id}/signal", requests.Signal),
    Route("POST", "/jobs/{job_id}/update", requests.Update),
    Route("POST", "/jobs/{job_id}/rerun", requests.Rerun),
    Route("GET", "/jobs/{job_id}/logs", requests.Logs),
    Route("GET", "/jobs/{job_id}/history", requests.History),
    Route("GET", "/jobs/{job_id}/outputs", requests.Fetch),
    Route("GET", "/jobs/{job_id}/explain", requests.Explain),
    Route("POST", "/cancel", requests.Cancel),
    Route("POST", "/rerun", requests.Rerun),
    Route("POST", "/explain", requests.Explain),
    Route("GET", "/history", requests.History),
    Route("GET", "/usage", requests.SumUsage),
    Route("GET", "/clusters", requests.ListClusters),
    Route("GET", "/clusters/{cluster}/nodes", requests.ListNodes),
    Route("POST", "/count", requests.CountJobs),
    Route("POST", "/bulk", requests.Bulk),
    Route("POST", "/clusters/{cluster}/drain", requests.Drain),
    Route("POST", "/clusters/{cluster}/resume", requests.Resume),
    Route("GET", "/tenants", requests.ListTenants),
    Route("POST", "/tenants/{tenant}/pause", requests.Pause),
    Route("POST", "/tenants/{tenant}/resume", requests.Resume),
    Route("GET", "/audit", requests.ReadAudit),
)

STATUSES: dict[str, int] = {
    Code.UNAUTHENTICATED: 401,
    Code.FORBIDDEN: 403,
    Code.NOT_FOUND: 404,
    Code.CONFLICT: 409,
    Code.INVALID: 422,
    Code.UNSUPPORTED: 422,
    Code.UNAVAILABLE: 503,
}
