"""The kinds of file store."""
