# UNTESTED: this image has never been built or run. From the repository's root:
#   docker build -f deploy/Dockerfile -t octavo:0.1.0 .
FROM python:3.12-slim

# The install compiles the CPU's kernels with g++. At run time Triton compiles its launchers with gcc, against the
# Python.h of the base image, so the build fails here if it could not.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc g++ libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN echo '#include <Python.h>' | gcc -x c -shared -fPIC -o /dev/null - \
    -I "$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')"

# torch has a layer of its own, so that a change to Octavo does not fetch it again.
COPY constraints.txt /tmp/
RUN pip install --no-cache-dir --requirement /tmp/constraints.txt
RUN --mount=target=/source,rw pip install --no-cache-dir --constraint /tmp/constraints.txt "/source[audio,grpc,otel,sentencepiece]"

RUN useradd --uid 10001 --create-home octavo && install -d -o octavo -g octavo /cache
USER 10001
ENV XDG_CACHE_HOME=/cache HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton CUDA_CACHE_PATH=/cache/cuda
# CUDA comes with torch, and the driver from the host. GKE only mounts it, and tells the linker nothing.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib PATH=$PATH:/usr/local/nvidia/bin
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility OCTAVO_HOST=0.0.0.0
VOLUME /cache
EXPOSE 8000

# With no shell in between, SIGTERM reaches the supervisor, which drains.
ENTRYPOINT ["octavo", "serve"]
