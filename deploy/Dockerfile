# From the repository's root: docker build -f deploy/Dockerfile -t yoda-stream .
FROM python:3.14-slim AS base

# Cached kernels load only for the target they were compiled for, so name one and not the builder's
# own processor. For Arm, or x86 without AVX2, pass --build-arg CPU=generic.
ARG CPU=x86-64-v3
ARG CPU_FEATURES=""
ENV NUMBA_CPU_NAME="$CPU" \
    NUMBA_CPU_FEATURES="$CPU_FEATURES" \
    PATH="/opt/yoda/bin:$PATH"

FROM base AS build
WORKDIR /src
COPY pyproject.toml requirements.lock README.md ./
COPY yoda_stream yoda_stream
RUN python3 -m venv /opt/yoda \
    && pip install -q --no-cache-dir --no-compile --only-binary :all: -c requirements.lock \
        '.[aws,dask,registry]' \
    && pip uninstall -qy pip \
    && find /opt/yoda/lib -type d -name tests -prune -exec rm -r {} + \
    && python -m compileall -q -j 0 /opt/yoda/lib
RUN NUMBA_CACHE_DIR=/opt/yoda/kernels yoda-stream compile --all \
    && chmod -R a+rX /opt/yoda/kernels
COPY deploy/entrypoint /opt/yoda/bin/entrypoint

FROM base
COPY --from=build /opt/yoda /opt/yoda
RUN install -d -m 1777 /var/cache/yoda
ENV HOME=/var/cache/yoda \
    TMPDIR=/var/cache/yoda \
    NUMBA_CACHE_DIR=/var/cache/yoda/kernels \
    YODA_CACHE_DIR=/var/cache/yoda \
    YODA_WEB__HOST=0.0.0.0
WORKDIR /var/cache/yoda
VOLUME /var/cache/yoda
USER 10001
EXPOSE 6066 9464
ENTRYPOINT ["sh", "/opt/yoda/bin/entrypoint"]
CMD ["worker"]
