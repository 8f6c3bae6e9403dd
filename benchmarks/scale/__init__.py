"""What one tenant's large or faulty work costs a worker, and what another tenant notices of it."""
