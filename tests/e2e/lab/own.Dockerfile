# A team's own image: it runs as root, and has torch and no transformers.
ARG BASE_IMAGE

FROM ${BASE_IMAGE} AS bare

FROM bare AS own
ARG TORCH_CPU_INDEX=https://download.pytorch.org/whl/cpu
COPY constraints.txt /
RUN pip install --no-cache-dir ${TORCH_CPU_INDEX:+--extra-index-url "$TORCH_CPU_INDEX"} \
      "$(grep '^torch==' /constraints.txt)+cpu"
RUN --mount=source=.,target=/steadytune pip install '/steadytune[script]'
