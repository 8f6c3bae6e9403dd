"""The services that run under a site's lease."""
