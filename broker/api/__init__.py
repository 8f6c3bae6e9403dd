"""What each request does, whichever transport brought it."""
