# From the repository's root:
#   docker build --file docker/Dockerfile --tag psmesh:cpu .
#   docker build --file docker/Dockerfile --tag psmesh:cuda --build-arg DEVICE=cuda .
ARG BASE=debian:bookworm-slim
FROM ${BASE}

RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        ca-certificates openjdk-17-jre-headless procps python3-venv tini \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/psmesh \
    && useradd --create-home --uid 1000 psmesh
ENV PATH=/opt/psmesh/bin:${PATH} PYSPARK_PYTHON=/opt/psmesh/bin/python LANG=C.UTF-8

# The usual build of torch brings CUDA's libraries. NVIDIA's container runtime adds the driver.
ARG DEVICE=cpu
ARG CPU_TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY constraints.txt /opt/psmesh/
RUN case "${DEVICE}" in \
        cpu) set -- --no-deps --index-url "${CPU_TORCH_INDEX}" ;; \
        cuda) set -- ;; \
        *) echo "DEVICE must be cpu or cuda, not ${DEVICE}" >&2; exit 1 ;; \
    esac \
    && pip install --no-cache-dir --constraint /opt/psmesh/constraints.txt "$@" torch

COPY . /usr/src/psmesh
RUN pip install --no-cache-dir --constraint /opt/psmesh/constraints.txt /usr/src/psmesh \
    && install /usr/src/psmesh/docker/entrypoint /usr/src/psmesh/docker/find-gpus /usr/local/bin/ \
    && install /usr/src/psmesh/docker/decom.sh /opt/ \
    && install --directory --owner psmesh --group psmesh /home/psmesh/runs
USER 1000:1000
WORKDIR /home/psmesh
# tini reaps the Python workers that outlive a killed executor.
ENTRYPOINT ["tini", "--", "entrypoint"]
CMD ["psmesh", "--help"]
