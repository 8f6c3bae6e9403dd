"""A folder per scheduler, and the SSH link, spool and job wrapper that they share."""
