# Edit the spec, not this file. Rendered in this folder by: tflaunch render compose -o compose.yaml
services:
  train-0:
    image: tflaunch:latest
    build:
      context: ../..
    environment:
      TFLAUNCH_SPEC_YAML: |
        # replaces devices.yaml
        gpus:
          device_ids: ["2", "3"]
        strategy:
          all_reduce: nccl
        workers:
          count: 2
        checkpoint:
          dir: outputs/checkpoints
      TFLAUNCH_GRANTED: "2"
      TFLAUNCH_WORKERS: train-0,train-1
      TFLAUNCH_WORKER_INDEX: "0"
    volumes: ["outputs:/app/outputs", "cache:/cache", "/run/lock:/run/lock"]
    shm_size: "1g"
    stop_grace_period: "60s"
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["2"]
              capabilities: [gpu]
  train-1:
    image: tflaunch:latest
    pull_policy: never
    environment:
      TFLAUNCH_SPEC_YAML: |
        # replaces devices.yaml
        gpus:
          device_ids: ["2", "3"]
        strategy:
          all_reduce: nccl
        workers:
          count: 2
        checkpoint:
          dir: outputs/checkpoints
      TFLAUNCH_GRANTED: "3"
      TFLAUNCH_WORKERS: train-0,train-1
      TFLAUNCH_WORKER_INDEX: "1"
    volumes: ["outputs:/app/outputs", "cache:/cache", "/run/lock:/run/lock"]
    shm_size: "1g"
    stop_grace_period: "60s"
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["3"]
              capabilities: [gpu]
volumes:
  outputs: {}
  cache: {}
