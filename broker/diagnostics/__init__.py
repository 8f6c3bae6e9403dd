"""What `check` finds, as values that any front end can show."""
