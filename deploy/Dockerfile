# UNTESTED: this image has never been built or run. From the repository's root:
#   docker build -f deploy/Dockerfile -t octavo:0.1.0 .
FROM python:3.12-slim

# The install compiles the CPU's kernels, and Triton its launchers at run time.
# CUDA comes with torch, and the driver from the host.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

# torch has a layer of its own, so that a change to Octavo does not fetch it again.
COPY constraints.txt /tmp/
RUN pip install --no-cache-dir --requirement /tmp/constraints.txt
RUN --mount=target=/source,rw pip install --no-cache-dir --constraint /tmp/constraints.txt "/source[grpc,sentencepiece]"

RUN useradd --uid 10001 --create-home octavo && install -d -o octavo -g octavo /cache
USER 10001
ENV XDG_CACHE_HOME=/cache HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton CUDA_CACHE_PATH=/cache/cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility OCTAVO_HOST=0.0.0.0
VOLUME /cache
EXPOSE 8000

# With no shell in between, SIGTERM reaches the supervisor, which drains.
ENTRYPOINT ["octavo", "serve"]
