"""One job's life, as pure functions over typed values."""
