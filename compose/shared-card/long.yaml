# Edit the spec, not this file. Rendered in this folder by: tflaunch render compose -o long.yaml --profile long
services:
  long:
    image: tflaunch:latest
    command: [train.py, --output, outputs/long]
    environment:
      TFLAUNCH_SPEC_YAML: |
        # replaces devices.yaml
        gpus:
          device_ids: ["2"]
        memory:
          limit: 8192MiB
      TFLAUNCH_GRANTED: "2"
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
volumes:
  outputs: {}
  cache: {}
