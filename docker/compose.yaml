# PostgreSQL with two sample tenants, and Landlord in front of it. The passwords are for trying it out.
#
#   docker compose --file docker/compose.yaml up --build
#   psql postgres://web.acme:web-password@127.0.0.1:6432/app --command 'TABLE notes'
#   psql postgres://web.globex:web-password@127.0.0.1:6432/app --command 'TABLE notes'
name: landlord

services:
  postgres:
    image: docker.io/library/postgres:18
    environment:
      POSTGRES_DB: app
      POSTGRES_PASSWORD: postgres-password
    volumes:
      - ./sample.sql:/docker-entrypoint-initdb.d/sample.sql:ro
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1]
      interval: 2s
      retries: 30

  landlord:
    image: landlord
    build:
      context: ..
      dockerfile: docker/Dockerfile
    environment:
      LANDLORD_DATABASE_URL: postgres://app:app-password@postgres:5432/app
      LANDLORD_TENANTS: acme=1,globex=2
      LANDLORD_PASSWORD: web-password
      LANDLORD_ADMIN_PASSWORD: admin-password
      LANDLORD__LISTEN: 0.0.0.0:6432
      # Only this project's containers and the host's loopback can reach the port.
      LANDLORD__ALLOW_PLAINTEXT: "true"
      LANDLORD__HTTP__LISTEN: 0.0.0.0:9127
    ports:
      - 127.0.0.1:6432:6432
      - 127.0.0.1:9127:9127
    read_only: true
    cap_drop: [ALL]
    # shutdown_timeout for running transactions, and then time to cancel queries and flush usage.
    stop_grace_period: 45s
    depends_on:
      postgres:
        condition: service_healthy
