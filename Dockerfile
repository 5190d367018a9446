# Edit Dockerfile.in, not this file. Written by: python -m tests.render.test_dockerfile
# Two targets: `gpu`, the default, and `cpu`, which has no CUDA wheels.
# Layers go from the least changed to the most, so an edit to the code redoes only the last.
ARG BASE=debian:trixie-slim

FROM ${BASE} AS python
# Debian replaces a package's version with each security fix, so a pin would soon fail.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 python3-venv tini \
    && apt-get clean && rm -rf /var/lib/apt/lists/* \
    && SOURCE_DATE_EPOCH=1 python3 -m venv /opt/venv \
    && useradd --uid 1000 --home-dir /cache --no-create-home tflaunch \
    && install -d -m 777 /app /app/outputs /cache
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /opt/tflaunch

FROM python AS wheel
COPY requirements/build.lock ./
RUN pip install --require-hashes -r build.lock
COPY Dockerfile.in README.md entrypoint.py pyproject.toml ./
COPY requirements/ requirements/
COPY src/ src/
RUN hatchling build --target wheel --directory /wheel

# Reads the project's dependencies and devices.yaml, and lists what each later layer installs.
FROM python AS lists
COPY requirements/install.py requirements/cpu.lock ./
RUN python install.py reader
COPY --from=wheel /wheel/ ./
RUN python install.py tflaunch
COPY app/ /project/
RUN python -m tflaunch.render.dependencies /project /lists

FROM python AS tensorflow
# `true` keeps the libraries, headers and symbols that install.py would leave out.
ARG KEEP_EVERYTHING=false
COPY requirements/install.py requirements/cpu.lock ./
COPY --from=lists /lists/tensorflow.txt ./
RUN python install.py tensorflow
ENV HOME=/cache PYTHONUNBUFFERED=1
# For Apptainer, where tini is not PID 1 (-s), and the host's PYTHONPATH and ~/.local come along (-I).
ENTRYPOINT ["tini", "-s", "--", "python3", "-I", "/opt/tflaunch/entrypoint.py"]

FROM tensorflow AS cpu
# deploy.system_packages, as devices.yaml has it at this build.
COPY --from=lists /lists/system.txt ./
RUN python3 install.py system
COPY requirements/app.lock ./
RUN python3 install.py locked app.lock
COPY --from=lists /lists/app/ app/
RUN python3 install.py app
COPY --from=wheel /wheel/ ./
RUN python3 install.py tflaunch
COPY --chown=1000:1000 entrypoint.py ./
WORKDIR /app
COPY --chown=1000:1000 app/ ./
USER 1000:1000
CMD ["/app/train.py"]

FROM tensorflow AS gpu
ARG KEEP_EVERYTHING=false
COPY requirements/cuda.lock ./
COPY --from=lists /lists/cuda.txt ./
# Three layers, since registries and pulls do badly with one of several GB.
RUN python install.py cuda nvidia-cudnn
# hadolint ignore=DL3059
RUN python install.py cuda nvidia-cublas nvidia-nccl
# hadolint ignore=DL3059
RUN python install.py cuda nvidia-
# GKE mounts the driver here. NVIDIA_VISIBLE_DEVICES stays unset, or a pod that asks for no GPU would get them all.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin TFLAUNCH_REQUIRE_GPU=1
# deploy.system_packages, as devices.yaml has it at this build.
COPY --from=lists /lists/system.txt ./
RUN python3 install.py system
COPY requirements/app.lock ./
RUN python3 install.py locked app.lock
COPY --from=lists /lists/app/ app/
RUN python3 install.py app
COPY --from=wheel /wheel/ ./
RUN python3 install.py tflaunch
COPY --chown=1000:1000 entrypoint.py ./
WORKDIR /app
COPY --chown=1000:1000 app/ ./
USER 1000:1000
CMD ["/app/train.py"]
