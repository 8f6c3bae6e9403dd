"""The wire contract: requests, replies and events, as msgspec structs."""
