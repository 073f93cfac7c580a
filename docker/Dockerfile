# Both bases are Debian, and the second is no older than the first. The first has Rust and a C++ compiler.
ARG BUILD_IMAGE=rust:1.95-bookworm
ARG RUN_IMAGE=debian:bookworm-slim
# Any image with /bin/micromamba, which installs CUDA's compiler from conda-forge.
ARG MICROMAMBA_IMAGE=mambaorg/micromamba:2.3.3

FROM ${MICROMAMBA_IMAGE} AS micromamba

FROM ${BUILD_IMAGE} AS build
COPY --from=micromamba /bin/micromamba /usr/local/bin/
# 12.8 is the first release that knows Blackwell. A build with 13 needs driver 580.
ARG CUDA_RELEASE=12.8
RUN micromamba create -q -y -p /toolkit -c conda-forge cuda-nvcc-impl "cuda-version=${CUDA_RELEASE}" \
    && mkdir /toolkit/lib64
ENV CUDA_LIBRARY_PATH=/toolkit NVCC=/toolkit/bin/nvcc
# Compute capabilities, such as 80,90. Unset, it is every one that is supported.
ARG PROOFD_CUDA_ARCHS
# What `proofd --version` names, since the context has no history.
ARG PROOFD_COMMIT
COPY . /source
RUN CARGO_PROFILE_RELEASE_STRIP=true \
    cargo install --locked --features cuda --path /source --root /installed

FROM ${RUN_IMAGE}
LABEL org.opencontainers.image.version="0.2.0"
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 10001 -g 10001 /data /keys
COPY --from=build /installed/bin/proofd /usr/local/bin/
COPY LICENSE-* /usr/share/doc/proofd/
# NVIDIA's container runtime reads the first two, and brings the host's GPUs and driver.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PROOFD_LISTEN=0.0.0.0:9830 PROOFD_DATA_DIR=/data PROOFD_PARAMS_DIR=/keys
USER 10001:10001
VOLUME ["/data", "/keys"]
EXPOSE 9830
HEALTHCHECK --interval=15s --timeout=5s --start-period=2m \
    CMD ["sh", "-c", "curl -fsk --noproxy '*' \"http${PROOFD_TLS_CERT:+s}://localhost:${PROOFD_LISTEN##*:}/healthz\""]
ENTRYPOINT ["proofd"]
CMD ["serve"]
