# The trainer, which a job's pods run. `make images` builds it; docs/launchers.md names the main build arguments.
# BASE needs Python 3.11.5 or a later 3.11, with its headers and venv, and apt-get.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS pip
# pip reads these from the environment. They stay in the stages that build, out of the image's history.
ARG PIP_INDEX_URL
ARG PIP_EXTRA_INDEX_URL
ARG PIP_FIND_LINKS
ARG PIP_CERT
ENV PIP_INDEX_URL=$PIP_INDEX_URL PIP_EXTRA_INDEX_URL=$PIP_EXTRA_INDEX_URL PIP_FIND_LINKS=$PIP_FIND_LINKS PIP_CERT=$PIP_CERT \
    PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PATH=/opt/venv/bin:$PATH
RUN python3 -m venv /opt/venv

FROM pip AS dependencies
# cuda or cpu. torch's CUDA build brings its own libraries, so the node supplies only the driver.
ARG DEVICE=cuda
COPY images/requirements/trainer.txt images/requirements/colossalai.txt /tmp/
RUN case "$DEVICE" in \
      cuda) ;; \
      cpu) sed -i 's/^torch==.*/&+cpu/' /tmp/trainer.txt ;; \
      *) echo "DEVICE is '$DEVICE'. Choose cuda or cpu." >&2; exit 1 ;; \
    esac \
 && pip install --requirement /tmp/trainer.txt && pip check \
 && python -c "import torch; assert bool(torch.version.cuda) == ('$DEVICE' == 'cuda'), 'not the $DEVICE build of torch'" \
 && pip install --no-deps --target /opt/venv/opt/colossalai --requirement /tmp/colossalai.txt

FROM pip AS project
COPY . /tmp/source
RUN pip install --no-deps --root /tmp/installed /tmp/source

FROM ${BASE}
# `use_kernels` compiles. Without the verbs libraries, NCCL falls back from InfiniBand and RoCE to TCP in silence.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ libibverbs1 ibverbs-providers \
 && rm -rf /var/lib/apt/lists/*
# In two layers, so that a node pulls the gigabytes again only when the dependencies have changed.
COPY --from=dependencies /opt/venv /opt/venv
COPY --from=project /tmp/installed/opt/venv /opt/venv
# GKE mounts the driver here, and tells the loader nothing.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
# Any user ID can write to /tmp, and torch wants a user's name for its caches.
ENV PATH=/opt/venv/bin:$PATH HOME=/tmp USER=rlhf PYTHONUNBUFFERED=1
WORKDIR /tmp
# A number, so that the kubelet can verify runAsNonRoot.
USER 1000:1000
CMD ["rlhf", "--help"]
