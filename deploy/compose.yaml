# Pavio on one NVIDIA GPU, behind Caddy for TLS. docs/deploy.md writes the two settings files and makes the first key.
name: pavio

services:
  pavio:
    image: pavio:cuda
    build:
      context: ..
      dockerfile: Dockerfile.cuda
    env_file: ${SETTINGS_DIR:-/etc/pavio}/pavio.env
    environment:
      PAVIO_DRAIN: 30s
      PAVIO_LOG_FORMAT: json
    # No port is published: Docker's rules would let it past the host's firewall, with /metrics and without TLS.
    volumes:
      - home:/home/pavio
      - /srv/pavio:/srv/pavio:ro
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
    healthcheck:
      # The image has no curl.
      test:
        - CMD
        - bash
        - -c
        - exec 3<>/dev/tcp/127.0.0.1/8000 && printf 'GET /health HTTP/1.0\r\nHost:localhost\r\n\r\n' >&3 && head -n 1 <&3 | grep -q ' 200 '
      # The first start downloads the model.
      start_period: 30m
    restart: unless-stopped
    # More than 10 s above PAVIO_DRAIN: requests that are cut must still be recorded.
    stop_grace_period: 60s
    # Without it, Pavio would be process 1, which a signal ends only once it has a handler.
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ulimits:
      # A core dump would put prompts on disk, out of an erasure's reach.
      core: 0
    logging:
      # Unlike the default driver, it rotates its files.
      driver: local

  caddy:
    image: caddy:2.11.2
    env_file: ${SETTINGS_DIR:-/etc/pavio}/proxy.env
    environment:
      PROXY_UPSTREAM: pavio:8000
    ports: ["80:80", "443:443", "443:443/udp"]
    volumes:
      - ./Caddyfile:/etc/caddy/Caddyfile:ro
      # Certificates must outlive the container, as their issuers limit how often they may be asked.
      - certificates:/data
    restart: unless-stopped
    # It carries the streams that Pavio is draining.
    stop_grace_period: 60s
    read_only: true
    tmpfs: [/config]
    cap_drop: [ALL]
    cap_add: [NET_BIND_SERVICE]
    security_opt: ["no-new-privileges:true"]
    logging:
      driver: local

volumes:
  home:
  certificates:
