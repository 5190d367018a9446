# Edit the spec, not this file. Rendered in this folder by: tflaunch render compose -o compose.yaml
services:
  train:
    image: tflaunch:latest
    build:
      context: ../..
    environment:
      TFLAUNCH_SPEC_YAML: |
        # replaces devices.yaml
        gpus:
          device_ids: [GPU-3c4d5e6f-2222-4222-8222-222222222222]
      TFLAUNCH_GRANTED: GPU-3c4d5e6f-2222-4222-8222-222222222222
    volumes: ["outputs:/app/outputs", "cache:/cache", "/run/lock:/run/lock"]
    shm_size: "1g"
    stop_grace_period: "60s"
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: [GPU-3c4d5e6f-2222-4222-8222-222222222222]
              capabilities: [gpu]
volumes:
  outputs: {}
  cache: {}
