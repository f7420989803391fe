# The launcher, which a pipeline's steps run. It creates jobs and follows them, so it has no torch.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
# pip reads these from the environment. They stay in this stage, out of the image's history.
ARG PIP_INDEX_URL
ARG PIP_EXTRA_INDEX_URL
ARG PIP_FIND_LINKS
ARG PIP_CERT
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PATH=/opt/venv/bin:$PATH
RUN python3 -m venv /opt/venv
COPY images/requirements/launcher.txt /tmp/
RUN pip install --requirement /tmp/launcher.txt
COPY . /tmp/source
RUN pip install --no-deps /tmp/source && pip uninstall --yes pip setuptools

FROM ${BASE}
COPY --from=build /opt/venv /opt/venv
# Any user ID can write to /tmp.
ENV PATH=/opt/venv/bin:$PATH HOME=/tmp PYTHONUNBUFFERED=1
WORKDIR /tmp
# A number, so that the kubelet can verify runAsNonRoot.
USER 1000:1000
CMD ["rlhf", "--help"]
