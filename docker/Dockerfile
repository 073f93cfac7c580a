# Both bases are Debian, and the second is no older than the first.
ARG BUILD_IMAGE=rust:1.95-bookworm
ARG RUN_IMAGE=debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-pip \
    && pip install --no-cache-dir --target /toolkit 'nvidia-cuda-nvcc==13.0.*' \
        'nvidia-cuda-runtime==13.0.*' 'nvidia-cuda-cccl==13.0.*' 'nvidia-cuda-crt==13.0.*' \
        'nvidia-nvvm==13.0.*' \
    && ln -s lib /toolkit/nvidia/cu13/lib64
ENV CUDA_LIBRARY_PATH=/toolkit/nvidia/cu13 NVCC=/toolkit/nvidia/cu13/bin/nvcc
# Compute capabilities, oldest first, such as 80,90. Unset, it is every one that is supported.
ARG PROOFD_CUDA_ARCHS
COPY . /source
RUN CARGO_PROFILE_RELEASE_STRIP=true \
    cargo install --locked --features cuda --path /source --root /installed

FROM ${RUN_IMAGE}
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 10001 -g 10001 /data /keys
COPY --from=build /installed/bin/proofd /usr/local/bin/
COPY LICENSE-* /usr/share/doc/proofd/
# NVIDIA's container runtime brings the host's driver.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PROOFD_LISTEN=0.0.0.0:9830 PROOFD_DATA_DIR=/data PROOFD_PARAMS_DIR=/keys
USER 10001:10001
VOLUME ["/data", "/keys"]
EXPOSE 9830
HEALTHCHECK --interval=15s --timeout=5s --start-period=2m \
    CMD ["sh", "-c", "curl -fsk --noproxy '*' \"http${PROOFD_TLS_CERT:+s}://localhost:${PROOFD_LISTEN##*:}/healthz\""]
ENTRYPOINT ["proofd"]
CMD ["serve"]
