# The operator. Build it from the repository's root:
#   docker build -f operator/Dockerfile -t steadytune-operator:0.1.0 .
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS requirements
WORKDIR /
COPY pyproject.toml tools/requirements.py /
RUN python requirements.py operator

FROM ${BASE_IMAGE} AS wheel
COPY --from=requirements /build-requirements.txt /
RUN pip install --no-cache-dir -r /build-requirements.txt
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --no-build-isolation --wheel-dir /dist /source

FROM ${BASE_IMAGE}
# kopf looks up the user's name, which fails under a UID that has no passwd entry unless USER is set.
ENV USER=steadytune HOME=/tmp PYTHONUNBUFFERED=1

# pip byte-compiles what it installs. Python could not do so later, on a read-only root.
COPY constraints.txt /opt/steadytune/
COPY --from=requirements /requirements.txt /opt/steadytune/
RUN pip install --no-cache-dir -c /opt/steadytune/constraints.txt -r /opt/steadytune/requirements.txt

COPY --from=wheel /dist /opt/steadytune/
RUN pip install --no-cache-dir --no-deps --no-index /opt/steadytune/*.whl

# Numeric, so that the kubelet can verify runAsNonRoot.
USER 65532:65532
ENTRYPOINT ["steadytune-operator"]
