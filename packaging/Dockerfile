# UNTESTED: this file has been linted, but never built. See docs/install.md.
#
#   docker build -f packaging/Dockerfile -t sapwood .
#
# For the CPU only, set both images to ubuntu:24.04.
ARG BUILD_IMAGE=nvidia/cuda:13.0.2-devel-ubuntu24.04
ARG RUN_IMAGE=nvidia/cuda:13.0.2-runtime-ubuntu24.04

FROM ${BUILD_IMAGE} AS build
WORKDIR /source
# The packages change more seldom than the code, and so get a layer of their own.
COPY scripts/setup scripts/
COPY cmake/fetch_xgrammar.cmake cmake/
RUN scripts/setup
COPY . .
RUN scripts/build && cmake --install build --strip --prefix /installed

FROM ${RUN_IMAGE}
# curl brings libcurl and OpenSSL, whose packages have other names on each release.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home sapwood \
    && install -d -o sapwood /home/sapwood/.cache
COPY --from=build /installed /usr/local
USER 10001
WORKDIR /home/sapwood
EXPOSE 30000
HEALTHCHECK --start-period=30m CMD ["curl", "-fsS", "http://127.0.0.1:30000/health"]
ENTRYPOINT ["sapwood", "serve", "--host", "0.0.0.0"]
