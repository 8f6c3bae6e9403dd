"""Listing a Slurm cluster, and working out what a job needs from it."""
