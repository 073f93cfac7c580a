# proofd on the CPU, with Jaeger. compose.gpu.yaml adds the GPUs, and compose.curio.yaml gRPC.
services:
  proofd:
    image: proofd:0.2.0
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args: [PROOFD_COMMIT]
    environment:
      NVIDIA_VISIBLE_DEVICES: void
      PROOFD_BACKEND: cpu
      PROOFD_TOKEN: ${PROOFD_TOKEN:?choose a token for clients}
      PROOFD_DEV_PARAMS: ${PROOFD_DEV_PARAMS:-false}
      PROOFD_PRELOAD: null
      PROOFD_TRACE_URL: http://localhost:16686/trace/{trace_id}
      OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318
    ports:
      - ${PUBLISH:-127.0.0.1:9830}:9830
    volumes:
      - data:/data
      - ${KEYS:-keys}:/keys
    read_only: true
    # For `doctor`, which keeps its trials there.
    tmpfs: [/tmp]
    cap_drop: [ALL]
    restart: unless-stopped
    # --drain-timeout and 6 s more.
    stop_grace_period: 31s

  jaeger:
    image: jaegertracing/jaeger:2.20.0
    ports:
      - 127.0.0.1:16686:16686
    restart: unless-stopped

volumes:
  data:
  keys:
