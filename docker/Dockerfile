# From the repository's root:
#   docker build -f docker/Dockerfile --target server -t byteps-like-server .
#   docker build -f docker/Dockerfile --target worker -t byteps-like-worker .

FROM python:3.11-bookworm AS wheel
WORKDIR /source
COPY CMakeLists.txt README.md pyproject.toml setup.py ./
COPY byteps_like byteps_like
COPY csrc csrc
COPY launcher launcher
COPY server server
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .

# A summation server, or the scheduler. It has no TensorFlow.
FROM python:3.11-slim-bookworm AS server
# Debian's UCX is for RDMA. Its archive keeps one version of each package, so a pin would break.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ibverbs-providers libucx0 tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 trainer
COPY --from=wheel /wheels /wheels
RUN pip install --no-cache-dir /wheels/*.whl
USER 1000:1000
WORKDIR /home/trainer
ENV DMLC_ROLE=server
ENTRYPOINT ["tini", "--", "bpslaunch"]

# One machine's workers. The container's command is theirs.
FROM server AS worker
USER 0:0
# For GPUs: --build-arg PACKAGES='tensorflow[and-cuda] scikit-learn'
ARG PACKAGES=scikit-learn
# hadolint ignore=DL3013,SC2086
RUN pip install --no-cache-dir "$(ls /wheels/*.whl)[tensorflow]" $PACKAGES
COPY examples examples
USER 1000:1000
ENV DMLC_ROLE=worker
CMD ["python", "examples/keras_digits.py"]
