# From the repository's root:
#   docker build -f k8s/Dockerfile -t caravan:0.1.0 .
#   docker build -f k8s/Dockerfile -t caravan:0.1.0-cuda --build-arg BACKEND=cuda .
ARG BACKEND=cpu
ARG CPU_BASE=debian:bookworm-slim
ARG CUDA_BUILD_BASE=nvidia/cuda:12.8.1-devel-ubuntu24.04
ARG CUDA_BASE=nvidia/cuda:12.8.1-runtime-ubuntu24.04

FROM ${CPU_BASE} AS cpu-build
FROM ${CPU_BASE} AS cpu
FROM ${CUDA_BUILD_BASE} AS cuda-build
FROM ${CUDA_BASE} AS cuda
# GKE mounts the node's driver here, and tells the loader nothing.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/cuda/lib64

FROM ${BACKEND}-build AS build
WORKDIR /source
COPY k8s/install.sh k8s/
RUN k8s/install.sh system build-essential python3-venv
ARG BACKEND
# `baseline` is AVX2 on x86-64. `all` has kernels for every generation, and picks at run time.
ARG CPU_KERNELS=baseline
ARG CMAKE_ARGS=
COPY pyproject.toml uv.lock ./
RUN k8s/install.sh dependencies
COPY README.md hatch_build.py ./
COPY caravan/__init__.py caravan/errors.py caravan/terminal.py caravan/py.typed caravan/
COPY caravan/chat caravan/chat/
COPY caravan/cli caravan/cli/
COPY caravan/config caravan/config/
COPY caravan/kernels caravan/kernels/
COPY caravan/llama caravan/llama/
COPY caravan/media caravan/media/
COPY caravan/server caravan/server/
COPY caravan/store caravan/store/
COPY cluster cluster/
COPY actors actors/
COPY deploy deploy/
RUN k8s/install.sh caravan

FROM ${BACKEND}
RUN --mount=source=k8s/install.sh,target=/install.sh /install.sh system \
    && useradd --uid 10001 --user-group --create-home caravan
COPY --from=build /opt/caravan /opt/caravan
# A GPU is seen only where one is asked for: NVIDIA's images show all of a node's by default.
ENV PATH=/opt/caravan/bin:$PATH NVIDIA_VISIBLE_DEVICES=void RAY_USAGE_STATS_ENABLED=0
USER 10001:10001
WORKDIR /home/caravan
# With this file in its home, Ray does not ask cloud metadata services where it runs.
RUN echo '{}' > ray_bootstrap_config.yaml
EXPOSE 8000
ENTRYPOINT ["caravan"]
CMD ["--help"]
