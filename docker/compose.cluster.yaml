# A scheduler, a worker on each of this machine's GPUs, and the DDP example as their client:
#   docker compose -f docker/compose.cluster.yaml up --build --exit-code-from train
# WORKERS is how many workers to wait for: set it to the number of GPUs.
name: gpu-shuffle-cluster

x-node: &node
  image: gpu-shuffle
  # UCX and NCCL pass GPU memory between processes through shared memory and pinned pages.
  ipc: host
  ulimits:
    memlock: -1
  volumes:
    - data:/var/tmp # A new volume takes this folder's mode, so the image's user can write to it.
  # UCX looks for a GPU in every process, the scheduler's and the client's too.
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            count: all
            capabilities: [gpu]

services:
  scheduler:
    <<: *node
    build:
      context: ..
      dockerfile: docker/Dockerfile
    # No port is published: whoever reaches a Dask scheduler can run code on its workers.
    command: dask scheduler --protocol ucx --host scheduler --port 8786 --no-dashboard

  workers:
    <<: *node
    depends_on: [scheduler]
    command: dask cuda worker ucx://scheduler:8786

  train:
    <<: *node
    depends_on: [workers]
    command: python examples/ddp_cluster.py --scheduler ucx://scheduler:8786 --workers ${WORKERS:-1} --folder /var/tmp/ratings

volumes:
  data:
