"""The HTTP front end, which turns calls under /v1 into requests for `api/`, and replies into responses."""
