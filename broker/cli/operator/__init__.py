"""The commands of those who run the workers."""
