"""The commands of producers and subscribers."""
