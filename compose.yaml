# RabbitMQ, PostgreSQL, two workers and a small Slurm cluster, to try the broker on one machine:
#   docker compose up --build --wait
#   echo "http://$(docker compose port worker 8080)/#/?token=hpc"    # a link to the dashboard
name: hpc-broker

x-health: &health
  interval: 5s
  timeout: 30s # a machine that is busy with jobs is slow, not ill
  retries: 3
  start_period: 120s

services:
  rabbitmq:
    image: ${RABBITMQ_IMAGE:-rabbitmq:4.2}
    hostname: rabbitmq # its data is filed under this name
    environment:
      RABBITMQ_DEFAULT_USER: hpc
      RABBITMQ_DEFAULT_PASS: ${RABBITMQ_PASSWORD:-hpc}
    ports:
      - 127.0.0.1:${RABBITMQ_PORT:-5672}:5672
    volumes:
      - rabbitmq:/var/lib/rabbitmq
    healthcheck:
      <<: *health
      # The port opens last. rabbitmq-diagnostics would boot an Erlang machine for every check.
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/5672"]
    restart: unless-stopped

  postgres:
    image: ${POSTGRES_IMAGE:-postgres:15}
    environment:
      POSTGRES_USER: hpc
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-hpc}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      <<: *health
      # Over TCP, because the server that sets up a new database answers on the Unix socket too.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=hpc]
    restart: unless-stopped

  cluster:
    image: ${CLUSTER_IMAGE:-hpc-broker-demo-cluster}
    build:
      context: .
      dockerfile: deploy/compose/cluster.Dockerfile
      args:
        - DEBIAN_IMAGE
    hostname: cluster
    init: true
    volumes:
      - cluster:/srv/cluster
      - login:/srv/login
    healthcheck:
      <<: *health
      test: [CMD-SHELL, "test -e /run/cluster-ready && sinfo"]
    stop_grace_period: 30s
    restart: unless-stopped

  worker:
    image: ${WORKER_IMAGE:-hpc-broker}
    build:
      context: .
      args:
        - PYTHON_IMAGE
    deploy:
      replicas: ${WORKERS:-2}
    environment:
      HPC_BROKER_AMQP_URL: amqp://hpc:${RABBITMQ_PASSWORD:-hpc}@rabbitmq/
      # This database has no certificate, and only the containers' own network reaches it.
      HPC_BROKER_DATABASE_URL: postgresql://hpc:${POSTGRES_PASSWORD:-hpc}@postgres/hpc?sslmode=disable
    ports:
      - 127.0.0.1::9464 # a free port for each worker
      - 127.0.0.1::8080 # the HTTP API and the dashboard
    volumes:
      - ./deploy/compose/broker.toml:/etc/hpc-broker/broker.toml:ro
      - login:/srv/login:ro
    depends_on:
      rabbitmq: { condition: service_healthy }
      postgres: { condition: service_healthy }
      cluster: { condition: service_healthy }
    healthcheck:
      <<: *health
      test: [CMD, python3, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:9464/readyz')"]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 40s # a worker drains within 25 s
    restart: unless-stopped

volumes:
  rabbitmq:
  postgres:
  cluster:
  login:
