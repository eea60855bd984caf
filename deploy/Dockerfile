# Adds kinestream to a job's image. From the repository's root:
#   docker build -f deploy/Dockerfile --build-arg JOB_IMAGE=my-job:1 -t my-job:1-kinestream .
# JOB_IMAGE needs Python 3.11 or later as `python3`. It needs no compiler, and its packages stay
# as they are.
ARG JOB_IMAGE=pytorch/pytorch:2.9.1-cuda12.8-cudnn9-runtime

FROM ${JOB_IMAGE} AS build
USER root
RUN apt-get update && apt-get install -y --no-install-recommends g++ python3-venv python3-dev
COPY . /src
RUN python3 -m venv /opt/kinestream && /opt/kinestream/bin/pip install --no-cache-dir "/src[nats]"
# The observer is compiled against the job's own torch.
RUN KINESTREAM_CACHE_DIR=/opt/kinestream/observers \
    /opt/kinestream/bin/kinestream doctor --build --python "$(command -v python3)"

FROM ${JOB_IMAGE}
COPY --from=build /opt/kinestream /opt/kinestream
ENV KINESTREAM_CACHE_DIR=/opt/kinestream/observers
# Last, so that the job's own `python` stays the first.
ENV PATH=${PATH}:/opt/kinestream/bin
