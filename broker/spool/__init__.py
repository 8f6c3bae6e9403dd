"""The shell scripts that run on a cluster, and the records that they leave there."""
