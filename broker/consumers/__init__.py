"""The AMQP front end: deliveries, replies, dead letters, and publishing events."""
