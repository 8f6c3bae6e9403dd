"""Run jobs from RabbitMQ on remote batch schedulers, exactly once."""
