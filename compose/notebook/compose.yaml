# Edit the spec, not this file. Rendered in this folder by: tflaunch render compose -o compose.yaml
services:
  notebook:
    image: tflaunch:notebook
    build:
      context: "."
    command:
      - "--"
      - jupyter
      - lab
      - --ip=0.0.0.0
      - --no-browser
      - --notebook-dir=outputs
    restart: unless-stopped
    environment:
      TFLAUNCH_SPEC_YAML: |
        # replaces devices.yaml
        gpus:
          count: 1
        memory:
          limit: "25%"
      TFLAUNCH_GRANTED: all
      JUPYTER_TOKEN: "${JUPYTER_TOKEN:?set it in your shell or in .env}"
    ports: ["127.0.0.1:8888:8888"]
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
