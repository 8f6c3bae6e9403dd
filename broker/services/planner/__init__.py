"""The services for jobs that wait for their parents or for a cluster to be chosen."""
