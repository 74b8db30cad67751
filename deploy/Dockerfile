# An image for the head and the workers of a RayCluster. Build it at the root of the repository:
#   docker build --platform linux/amd64 -f deploy/Dockerfile -t IMAGE .
# The notebook must have the same minor version of Python, and the same version of Ray.
ARG PYTHON_VERSION=3.12
FROM python:${PYTHON_VERSION}-slim
ARG RAY_VERSION=2.61.0

# The probes of KubeRay 1.5 run wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /src/
COPY tpunb /src/tpunb
RUN pip install --no-cache-dir "/src[kuberay,tpu,train]" "ray==${RAY_VERSION}" && rm -rf /src

WORKDIR /work
