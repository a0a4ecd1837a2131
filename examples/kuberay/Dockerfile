# From the root of a checkout: docker build -f examples/kuberay/Dockerfile -t REGISTRY/rayreplay .
FROM rocm/dev-ubuntu-24.04:7.0.2-complete
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update && apt-get install -y python3-venv ibverbs-providers wget && python3 -m venv /opt/venv
ENV ROCM_HOME=/opt/rocm LD_LIBRARY_PATH=/opt/rocm/lib PATH=/opt/venv/bin:/opt/rocm/bin:$PATH
COPY pyproject.toml README.md /opt/rayreplay/
COPY rayreplay /opt/rayreplay/rayreplay
RUN pip install --no-cache-dir "ray[default,client]==2.61.0" "/opt/rayreplay[rocm]" /opt/rocm/share/amd_smi
