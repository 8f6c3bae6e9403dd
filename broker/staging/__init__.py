"""Object stores, and moving files in and out of working directories."""
