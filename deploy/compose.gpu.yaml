# Gives the worker the host's GPUs:
#   docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up --build --detach
services:
  worker:
    build:
      dockerfile: deploy/Dockerfile.gpu
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
