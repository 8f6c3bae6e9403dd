"""What OpenPBS and Torque still share of their common ancestor."""
