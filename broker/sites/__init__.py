"""A small service for each duty of a site's lease holder."""
