# A replica set of one member, Mailpit and Valkey, all on loopback:
#
#   docker compose up -d --wait
#   MONGODB_URI='mongodb://127.0.0.1/shop?directConnection=true' SMTP_URL=smtp://127.0.0.1:1025 \
#     cargo run --example shop
#
# The mail is then at http://127.0.0.1:8025.
services:
  mongodb:
    image: mongo:8.0
    command:
      - --replSet=rs0
      - --bind_ip_all
      # The tests make many databases, whose files would otherwise stay open after they are dropped.
      - --setParameter=minSnapshotHistoryWindowInSeconds=0
      - --syncdelay=1
      - --directoryperdb
    environment:
      # Without it, MongoDB 8.0 crashes on Linux 6.19 to 7.0.13 (SERVER-121912).
      GLIBC_TUNABLES: glibc.pthread.rseq=1
    ports:
      - 127.0.0.1:27017:27017
    ulimits:
      nofile: 64000
    healthcheck:
      # The first check also initiates the set.
      test:
        - CMD
        - mongosh
        - --quiet
        - --eval
        - >-
          if (!db.hello().setName) rs.initiate({_id: 'rs0', members: [{_id: 0, host: '127.0.0.1:27017'}]});
          quit(db.hello().isWritablePrimary ? 0 : 1)
      interval: 2s
      retries: 30

  mailpit:
    image: axllent/mailpit:v1.30
    ports:
      - 127.0.0.1:1025:1025
      - 127.0.0.1:8025:8025

  # For an outbox on BullMQ, at redis://127.0.0.1.
  valkey:
    image: valkey/valkey:9.1
    command: [--appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction]
    ports:
      - 127.0.0.1:6379:6379
