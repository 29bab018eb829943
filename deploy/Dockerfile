# From the root of a checkout:
#
#   docker build -f deploy/Dockerfile -t lightship:0.1.0 .
#   docker build -f deploy/Dockerfile -t lightship-example:0.1.0 --target example .

FROM debian:12-slim AS build
WORKDIR /source
COPY scripts/lib scripts/lib
RUN bash -c 'source scripts/lib && install_packages "${BUILD_PACKAGES[@]}"'
COPY . .
RUN cmake --preset release -DLIGHTSHIP_BUILD_TESTS=OFF -DLIGHTSHIP_BUILD_BENCHMARKS=OFF \
      -DCMAKE_SKIP_RPATH=ON \
 && cmake --build build \
 && cmake --install build --prefix /staged --strip \
 && deploy/runtime-packages /staged/bin/lightship /staged/lib/liblightship.so >/staged/packages

FROM debian:12-slim AS runtime
COPY --from=build /staged/packages /tmp/packages
RUN apt-get update \
 && xargs apt-get install --yes --no-install-recommends ca-certificates </tmp/packages \
 && rm -rf /var/lib/apt/lists/* /tmp/packages

FROM runtime AS example
COPY --from=build /usr/share/datasets/fashion-mnist /usr/share/datasets/fashion-mnist
COPY --from=build /staged/lib/ /usr/local/lib/
COPY --from=build /source/build/bin/fashion_mnist /usr/local/bin/
RUN ldconfig
USER 65532:65532
ENTRYPOINT ["fashion_mnist"]

FROM runtime
COPY --from=build /staged/bin/lightship /usr/local/bin/
USER 65532:65532
ENTRYPOINT ["lightship"]
