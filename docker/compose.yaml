# docker compose --file docker/compose.yaml run --rm gpu-shuffle [COMMAND]
services:
  gpu-shuffle:
    image: gpu-shuffle
    build:
      context: ..
      dockerfile: docker/Dockerfile
    shm_size: 1gb
    ulimits:
      memlock: -1 # For pinned memory.
    volumes:
      # The container's user, uid 1001, must be able to read it.
      - ${DATA:-.}:/data:ro
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
