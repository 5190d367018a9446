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
          device_ids: ["1", "2"]
        strategy:
          kind: mirrored
      TFLAUNCH_GRANTED: "1,2"
    volumes: ["outputs:/app/outputs", "cache:/cache", "/run/lock:/run/lock"]
    shm_size: "2g"
    stop_grace_period: "60s"
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["1", "2"]
              capabilities: [gpu]
volumes:
  outputs: {}
  cache: {}
