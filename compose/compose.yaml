# Edit the spec, not this file. Rendered in this folder by: tflaunch render compose -o compose.yaml --spec ../app/devices.yaml --profile compose
services:
  train:
    image: tflaunch:latest
    build:
      context: ".."
    environment:
      TFLAUNCH_SPEC_YAML: |
        # replaces devices.yaml
        gpus:
          device_ids: ["0"]
        memory:
          limit: 3072MiB
      TFLAUNCH_GRANTED: "0"
    volumes: ["outputs:/app/outputs", "cache:/cache", "/run/lock:/run/lock"]
    shm_size: "1g"
    stop_grace_period: "60s"
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["0"]
              capabilities: [gpu]
volumes:
  outputs: {}
  cache: {}
