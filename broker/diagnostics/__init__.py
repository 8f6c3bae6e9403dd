"""What `check` finds, as values that any front can show."""
