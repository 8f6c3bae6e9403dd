"""Building the sbatch command, and reading its answer."""
