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
          count: 1
          name: [A100]
          exclusive: true
          wait: "3600.0s"
      TFLAUNCH_GRANTED: all
    volumes: ["outputs:/app/outputs", "cache:/cache", "/run/lock:/run/lock"]
    shm_size: "1g"
    stop_grace_period: "60s"
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
volumes:
  outputs: {}
  cache: {}
