# Give these as --build-arg NAME=VALUE to Docker (with BuildKit), or as NAME=VALUE to `make image`.
#   BASE_IMAGE                      Any Debian 12 image; give a digest to fix it
#   CUDA                            A build of PyTorch's index, such as cu130; run with --gpus or --nv
#   PIP_INDEX_URL, TORCH_INDEX_URL  Where packages come from
#   WHEELS                          A folder of wheels, looked at beside the indexes
#   ATLASES, TEMPLATEFLOW           Folders of atlas files to copy in
#   ATLAS_NAMES                     The atlases that the image must have; by default all
#   BIDS_ECGCN_OFFLINE              1 fails the build instead of downloading an atlas
# Docker takes folders only under build/inputs/. `make image` takes any, and copies them there.
# Given ATLASES, it downloads no atlas and requires only Yeo114.
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${BASE_IMAGE} AS python
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3 \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/*


FROM python AS pip
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/*
ENV PIP_CERT=/etc/ssl/certs/ca-certificates.crt PIP_FIND_LINKS=/wheels PIP_NO_CACHE_DIR=1


FROM pip AS dependencies
ARG PIP_INDEX_URL=https://pypi.org/simple
ARG CUDA=cpu
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/${CUDA}
ARG WHEELS=container/empty
COPY ${WHEELS}/ /wheels/
COPY requirements.lock constraints.txt /
# The lock holds all but torch, whose builds differ by index. What is removed serves only to
# compile extensions and to test torch itself. Debian's pip rejects some wheels on torch's index.
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --upgrade pip \
    && /opt/venv/bin/pip install --require-hashes --requirement /requirements.lock \
    && /opt/venv/bin/pip install --index-url "${TORCH_INDEX_URL}" --constraint /constraints.txt torch \
    && rm -rf /opt/venv/lib/python3*/site-packages/torch/include \
        /opt/venv/lib/python3*/site-packages/torch/test


# The app and the atlases are gathered under /app, so that changing them rebuilds no large layer.
FROM pip AS app
ARG PIP_INDEX_URL=https://pypi.org/simple
ARG ATLASES=container/empty
ARG TEMPLATEFLOW=container/empty
ARG ATLAS_NAMES=""
ARG BIDS_ECGCN_OFFLINE=0
COPY ${ATLASES}/ ${TEMPLATEFLOW}/ /app/opt/atlases/
COPY pyproject.toml README.md LICENSE /source/
COPY bids_ecgcn /source/bids_ecgcn
# The first line of each command drops the host's Python variables, which Apptainer passes in.
RUN --mount=type=bind,from=dependencies,source=/opt/venv,target=/opt/venv \
    --mount=type=bind,from=dependencies,source=/wheels,target=/wheels \
    /opt/venv/bin/pip install --no-deps --no-warn-script-location --root /app /source \
    && export PYTHONPATH=/app/opt/venv/lib/python3.11/site-packages \
    && /opt/venv/bin/pip check \
    && BIDS_ECGCN_ATLASES=/app/opt/atlases /app/opt/venv/bin/bids-ecgcn-tools \
        fetch-atlases ${ATLAS_NAMES} \
    && sed -i '1c #!/usr/bin/env -S -u PYTHONPATH -u PYTHONHOME /opt/venv/bin/python' \
        /app/opt/venv/bin/* \
    && chmod -R a+rX /app


FROM python
LABEL org.opencontainers.image.title="bids_ecgcn" \
    org.opencontainers.image.description="A BIDS App for effective connectivity and population-graph classification of resting-state fMRI" \
    org.opencontainers.image.licenses="MIT"
ENV PATH=/opt/venv/bin:/usr/local/bin:/usr/bin:/bin \
    BIDS_ECGCN_ATLASES=/opt/atlases \
    LANG=C.UTF-8 \
    PYTHONNOUSERSITE=1 \
    PYTHONSAFEPATH=1
ENTRYPOINT ["/opt/venv/bin/bids-ecgcn"]
COPY --from=dependencies /opt/venv /opt/venv
COPY --from=app /app/opt /opt
