# One host. docs/howto/containers.md says how to make the four variables.
name: shop

x-onceward: &onceward
  image: shop:1
  pull_policy: never
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-running: &running
  <<: *onceward
  restart: unless-stopped
  environment:
    ONCEWARD_DATABASE_URL: postgresql://shop@db/shop
    PGPASSWORD: ${WORKER_PASSWORD:?}
    ONCEWARD_KEY: ${ONCEWARD_KEY:?}
  # It has the witness and the operator file. Never restore it together with the database.
  volumes: ["home:/var/lib/onceward"]
  depends_on:
    migrate: { condition: service_completed_successfully }
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - import urllib.request as r; r.urlopen("http://127.0.0.1:9471/readyz", timeout=4)
    interval: 10s
    start_period: 30s
  # Longer than any tool's or handler's timeout, or calls in flight become unknown.
  stop_grace_period: 90s

services:
  db:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_PASSWORD: ${ADMIN_PASSWORD:?}
      OWNER_PASSWORD: ${OWNER_PASSWORD:?}
      WORKER_PASSWORD: ${WORKER_PASSWORD:?}
    volumes:
      - data:/var/lib/postgresql/data
      - ./roles.sql:/docker-entrypoint-initdb.d/roles.sql:ro
    healthcheck:
      # By TCP, on which it does not listen until roles.sql has run.
      test: [CMD, pg_isready, --host, 127.0.0.1]
      interval: 2s
      start_period: 60s

  migrate:
    <<: *onceward
    command: [migrate, --runtime-role, shop]
    environment:
      ONCEWARD_DATABASE_URL: postgresql://shop_owner@db/shop
      PGPASSWORD: ${OWNER_PASSWORD:?}
    depends_on:
      db: { condition: service_healthy }

  worker:
    <<: *running
    command: [worker, "shop:app", --monitor, "0.0.0.0:9471"]
    deploy: { replicas: 2 }

  # For a proxy on this host that ends TLS. Its requests come from one of Docker's own addresses.
  serve:
    <<: *running
    command: [serve, --host, 0.0.0.0, --port, "8471", --behind-proxy, 172.16.0.0/12,
              --monitor, "0.0.0.0:9471"]
    ports: ["127.0.0.1:8471:8471"]

volumes:
  data:
  home:
