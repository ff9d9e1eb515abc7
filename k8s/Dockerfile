# From the repository's root: docker build -f k8s/Dockerfile -t thoughtbeam .
# The wheels bring CUDA with them, and the same image runs on a CPU.
FROM python:3.11-slim

# KubeRay's probes need wget, Triton a C compiler, the drain hook pgrep, and the code verifier bubblewrap.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap g++ procps wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /source
COPY pyproject.toml requirements.txt ./
RUN pip install --no-cache-dir uv \
    && uv pip install --system --no-cache --compile-bytecode -r pyproject.toml -c requirements.txt
COPY README.md LICENSE ./
COPY thoughtbeam thoughtbeam
RUN uv pip install --system --no-cache --compile-bytecode --no-deps .

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
# Ray probes cloud metadata addresses unless this file exists.
RUN echo '{}' > ray_bootstrap_config.yaml
# GKE mounts the driver under /usr/local/nvidia instead of injecting it. nvcc comes with the wheels.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    CUDA_HOME=/usr/local/lib/python3.11/site-packages/nvidia/cu13 \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib
ENV PATH=$PATH:/usr/local/nvidia/bin:$CUDA_HOME/bin
