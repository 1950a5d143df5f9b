# Two targets: `cpu` has Horovod with Gloo, and `gpu` adds CUDA's libraries, NCCL and Open MPI.
# scripts/docker/build.sh builds them, and scripts/docker/launch.sh runs them.

# Any Debian or Ubuntu whose python3 is 3.11, 3.12 or 3.13.
ARG BASE_IMAGE=debian:12-slim
# Lends CUDA 12's compiler to the gpu target's build. Nothing of it is in the result.
ARG CUDA_IMAGE=nvidia/cuda:12.9.1-devel-ubuntu22.04

FROM ${BASE_IMAGE} AS base
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates openssh-client python3 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home bert \
    && install -d -o bert /results /workspace/bert/results
ENV VIRTUAL_ENV=/opt/venv PATH=/opt/venv/bin:$PATH

FROM base AS dependencies
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ make python3-venv \
    && python3 -m venv /opt/venv
WORKDIR /build
ENV PIP_CONSTRAINT=/build/constraints.txt
COPY constraints.txt pyproject.toml ./
RUN --mount=type=cache,target=/root/.cache \
    python -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
        <pyproject.toml >requirements.txt \
    && pip install --quiet -r requirements.txt

# Picks out the modules that importing the installer loads. Only those reach the stages below, so a change
# to the rest of the source leaves Horovod's layer as it is.
FROM dependencies AS installer
COPY bert_recipe bert_recipe
# The package's own __init__.py would bring in the Python API, which the installer does not use.
RUN mkdir /installer && rm bert_recipe/__init__.py \
    && python -B -c 'import os, sys, bert_recipe.distributed.install.installer; \
print(*(os.path.relpath(m.__file__) for n, m in sys.modules.items() if n.startswith("bert_recipe.")))' >modules \
    && xargs cp --parents --target-directory=/installer <modules

FROM dependencies AS cpu-build
COPY --from=installer /installer .
RUN --mount=type=cache,target=/root/.cache \
    python -c 'from bert_recipe.distributed.install.installer import install_horovod as i; i(gpu=False)'

FROM ${CUDA_IMAGE} AS cuda

FROM dependencies AS gpu-build
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update && apt-get install -y --no-install-recommends libopenmpi-dev openmpi-bin
COPY --from=cuda /usr/local/cuda /usr/local/cuda
COPY --from=installer /installer .
RUN --mount=type=cache,target=/root/.cache \
    python -c 'from bert_recipe.distributed.install.installer import install_horovod as i; i(gpu=True, mpi=True)'

FROM base AS cpu
COPY --from=cpu-build /opt/venv /opt/venv
WORKDIR /workspace/bert
COPY . .
# Editable, so that a checkout mounted here takes the copy's place.
RUN pip install --quiet --no-cache-dir --no-deps -e .
USER bert
CMD ["bash"]

FROM base AS gpu
ARG DEBIAN_FRONTEND=noninteractive
# NCCL uses InfiniBand and RoCE through the verbs providers.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ibverbs-providers openmpi-bin \
    && rm -rf /var/lib/apt/lists/*
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=gpu-build /opt/venv /opt/venv
WORKDIR /workspace/bert
COPY . .
RUN pip install --quiet --no-cache-dir --no-deps -e .
USER bert
CMD ["bash"]
