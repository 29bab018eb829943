# From the root of a checkout:
#
#   docker build -f deploy/Dockerfile -t lightship:0.1.0 .
#   docker build -f deploy/Dockerfile -t lightship-example:0.1.0 --target example .
#   docker build -f deploy/Dockerfile -t lightship-pytorch:0.1.0 --target pytorch .
#
# The first has the program `lightship` alone. The second adds the C++ examples and their data. The
# third has PyTorch for CUDA, the Python package, the program and the PyTorch examples, and can be
# the base of your own trainer's image. --build-arg PYTORCH=2.9 chooses another release of PyTorch.

FROM debian:12-slim AS base
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates \
 && rm -rf /var/lib/apt/lists/* \
 && groupadd --gid 65532 lightship \
 && useradd --uid 65532 --gid 65532 --home-dir /tmp --no-create-home --no-log-init lightship

FROM base AS tools
WORKDIR /source
COPY scripts/lib scripts/lib
RUN bash -c 'source scripts/lib && install_packages "${BUILD_PACKAGES[@]}" python3-dev python3-venv'
# With no locale, Python would set one for the wheel's build, and ccache would then find nothing.
ENV LANG=C.UTF-8

FROM tools AS build
COPY . .
RUN --mount=type=cache,target=/root/.cache/ccache \
    cmake --preset release -DLIGHTSHIP_BUILD_TESTS=OFF -DLIGHTSHIP_BUILD_BENCHMARKS=OFF \
      -DCMAKE_SKIP_INSTALL_RPATH=ON \
 && cmake --build build --parallel "$(nproc)" \
 && cmake --install build --prefix /staged --strip \
 && deploy/runtime-packages build/bin/* >/staged/packages

# The compiler and its flags are those of the stage above, so ccache has all but the Python module.
FROM build AS wheel
RUN --mount=type=cache,target=/root/.cache/ccache \
    python3 -m venv /venv \
 && CXX=c++ SKBUILD_CMAKE_DEFINE=LIGHTSHIP_WERROR=ON CMAKE_BUILD_PARALLEL_LEVEL="$(nproc)" \
      /venv/bin/pip wheel --no-cache-dir --no-deps --wheel-dir /wheel . \
 && python3 -m zipfile --extract /wheel/*.whl /unpacked \
 && deploy/runtime-packages /unpacked/lightship/*.so /unpacked/*.data/scripts/* >/wheel/packages

# PyTorch's gigabytes come before anything of Lightship's, so that a new Lightship shares that layer
# with the last. torch.compile needs the compiler, and NCCL needs the verbs libraries for RDMA.
FROM base AS torch
ARG PYTORCH=2.16
ENV PATH=/opt/venv/bin:$PATH
RUN apt-get update \
 && apt-get install --yes --no-install-recommends \
      dataset-fashion-mnist g++ ibverbs-providers python3-dev python3-venv \
 && rm -rf /var/lib/apt/lists/* \
 && python3 -m venv /opt/venv \
 && pip install --no-cache-dir numpy "torch==$PYTORCH.*"

FROM torch AS pytorch
RUN --mount=type=bind,from=wheel,source=/wheel,target=/wheel \
    apt-get update \
 && xargs apt-get install --yes --no-install-recommends </wheel/packages \
 && rm -rf /var/lib/apt/lists/* \
 && pip install --no-cache-dir /wheel/*.whl
COPY examples/pytorch /opt/lightship/examples
WORKDIR /opt/lightship/examples
# NVIDIA's container runtime adds the driver's libraries that are named here. Where a node mounts
# them instead, as on GKE, they are in /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["lightship"]

FROM base AS runtime
COPY --from=build /staged/packages /tmp/packages
RUN apt-get update \
 && xargs apt-get install --yes --no-install-recommends </tmp/packages \
 && rm -rf /var/lib/apt/lists/* /tmp/packages
COPY --from=build /staged/bin/lightship /usr/local/bin/
ENTRYPOINT ["lightship"]

FROM runtime AS example
COPY --from=build /usr/share/datasets/fashion-mnist /usr/share/datasets/fashion-mnist
COPY --from=build /staged/lib/ /usr/local/lib/
COPY --from=build /source/build/bin/fashion_mnist /source/build/bin/sharded /usr/local/bin/
RUN ldconfig
USER 65532:65532

FROM runtime
USER 65532:65532
