"""The HTTP front: it turns calls under /v1 into requests for `api/`, and their replies into responses."""
