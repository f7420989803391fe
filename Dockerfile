# The trainer, which a job's pods run. `make images` builds it; docs/images.md lists the build arguments.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
# cuda or cpu. torch's CUDA build brings its own libraries, so the node supplies only the driver.
ARG DEVICE=cuda
# pip reads these from the environment. They stay in this stage, out of the image's history.
ARG PIP_INDEX_URL
ARG PIP_EXTRA_INDEX_URL
ARG PIP_FIND_LINKS
ARG PIP_CERT
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PATH=/opt/venv/bin:$PATH
RUN python3 -m venv /opt/venv
COPY images/requirements/trainer.txt /tmp/
RUN case "$DEVICE" in \
      cuda) ;; \
      cpu) sed -i 's/^torch==.*/&+cpu/' /tmp/trainer.txt ;; \
      *) echo "DEVICE is '$DEVICE'. Choose cuda or cpu." >&2; exit 1 ;; \
    esac \
 && pip install --requirement /tmp/trainer.txt \
 && python -c "import torch; assert bool(torch.version.cuda) == ('$DEVICE' == 'cuda'), 'not the $DEVICE build of torch'"
COPY . /tmp/source
RUN pip install --no-deps /tmp/source && pip check \
 && pip install --no-deps --requirement /tmp/source/images/requirements/colossalai.txt

FROM ${BASE}
# `use_kernels` compiles.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/venv /opt/venv
# Any user ID can write to /tmp, and torch wants a user's name for its caches.
ENV PATH=/opt/venv/bin:$PATH HOME=/tmp USER=rlhf PYTHONUNBUFFERED=1
WORKDIR /tmp
# A number, so that the kubelet can verify runAsNonRoot.
USER 1000:1000
CMD ["rlhf", "--help"]
