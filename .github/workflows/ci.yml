name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    container:
      image: debian:12
      # The chaos test makes network namespaces, and the tests leave orphans for an init to reap.
      options: --privileged --init
    timeout-minutes: 90
    steps:
      - run: apt-get update -qq && apt-get install -y -qq bzip2 ca-certificates curl git
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      # For etcd, kube-apiserver and the CPU build of PyTorch.
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: .ci/run
