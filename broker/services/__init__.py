"""What a worker runs while it holds a lease."""
