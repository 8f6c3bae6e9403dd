"""The AMQP front: deliveries, replies, dead letters, and publishing events."""
