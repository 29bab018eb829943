# For a tag such as v0.1.0, builds the wheels and the images for x86-64 and Arm. The wheels go into a
# draft of the release, and the images to the repository owner's space on ghcr.io.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  IMAGES: lightship lightship-example lightship-pytorch

jobs:
  version:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.read.outputs.version }}
      registry: ${{ steps.read.outputs.registry }}
    steps:
      - uses: actions/checkout@v4
      - id: read
        run: |
          version=$(sed -nE 's/^project\(lightship VERSION ([0-9.]+).*/\1/p' CMakeLists.txt)
          if [[ $GITHUB_REF_NAME != "v$version" ]]; then
            echo "::error::The tag is $GITHUB_REF_NAME, but CMakeLists.txt has the version $version"
            exit 1
          fi
          echo "version=$version" >>"$GITHUB_OUTPUT"
          echo "registry=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >>"$GITHUB_OUTPUT"

  wheels:
    needs: version
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    container:
      image: debian:12
      # The check mounts /proc in a bare root, and leaves orphans for an init to reap.
      options: --privileged --init
    timeout-minutes: 90
    steps:
      - run: apt-get update -qq && apt-get install -y -qq bzip2 ca-certificates curl git
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - name: Build and check the wheels
        run: scripts/acceptance wheels
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.runner }}
          path: dist/*.whl
          if-no-files-found: error

  images:
    needs: [version, wheels]
    strategy:
      matrix:
        include:
          - { runner: ubuntu-24.04, arch: amd64 }
          - { runner: ubuntu-24.04-arm, arch: arm64 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    permissions:
      contents: read
      packages: write
    env:
      REGISTRY: ${{ needs.version.outputs.registry }}
      TAG: ${{ needs.version.outputs.version }}-${{ matrix.arch }}
    steps:
      - name: Make room for PyTorch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/checkout@v4
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Build, start and push each image
        run: |
          for image in $IMAGES; do
            target=()
            [[ $image == lightship ]] || target=(--target "${image#lightship-}")
            docker build --file deploy/Dockerfile "${target[@]}" --tag "$REGISTRY/$image:$TAG" \
              --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
            docker run --rm --entrypoint lightship "$REGISTRY/$image:$TAG" --version
            docker push "$REGISTRY/$image:$TAG"
          done

  publish:
    needs: [version, wheels, images]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      REGISTRY: ${{ needs.version.outputs.registry }}
      VERSION: ${{ needs.version.outputs.version }}
    steps:
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Give both processors' images one tag
        run: |
          for image in $IMAGES; do
            tag=$REGISTRY/$image:$VERSION
            docker buildx imagetools create --tag "$tag" "$tag-amd64" "$tag-arm64"
          done
      - uses: actions/download-artifact@v4
        with:
          pattern: wheels-*
          merge-multiple: true
          path: dist
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          gh release create "$GITHUB_REF_NAME" dist/*.whl --repo "$GITHUB_REPOSITORY" \
            --draft --verify-tag --generate-notes
