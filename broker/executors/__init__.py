"""A folder per scheduler, and the SSH link, batch script and job wrapper that they share."""
