"""A folder for each scheduler, which builds its commands and parses their output."""
