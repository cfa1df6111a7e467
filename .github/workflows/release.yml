# A tag such as v0.2.0 releases the program and its wheel for every platform, if the tests pass.
# Started by hand, this workflow tests and builds but releases nothing.
name: release

on:
  push:
    tags: ["v[0-9]*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  build:
    name: ${{ matrix.target }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu }
          - { runner: macos-15, target: aarch64-apple-darwin }
          - { runner: macos-15-intel, target: x86_64-apple-darwin }
          - { runner: windows-2025, target: x86_64-pc-windows-msvc }
    env:
      TARGET: ${{ matrix.target }}
      # The Windows runner has no assembler for the TLS library.
      AWS_LC_SYS_PREBUILT_NASM: "1"
      # Windows gives the main thread an eighth of the stack that Linux does, and does not always have the C runtime.
      CARGO_TARGET_X86_64_PC_WINDOWS_MSVC_RUSTFLAGS: -C link-arg=/STACK:8388608 -C target-feature=+crt-static
    steps:
      - uses: actions/checkout@v4
      - uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.target }}
          rust-toolchain: stable
          # The glibc of RHEL 8, which many clusters run.
          manylinux: "2_28"
          args: --release --out wheels
      - uses: astral-sh/setup-uv@v6
      - name: Install the wheel, and try it
        run: |
          UV_TOOL_BIN_DIR=bin uv tool install wheels/*.whl
          [ "$GITHUB_REF_TYPE" != tag ] || [ "$(bin/cudabox --version)" = "cudabox ${GITHUB_REF_NAME#v}" ]
          for recipe in recipes/*.yaml; do bin/cudabox render "$recipe" >/dev/null; done
      # Only these runners have a Docker daemon for Linux images.
      - if: runner.os == 'Linux'
        run: bin/cudabox build recipes/quickstart.yaml --set "arch=$(dpkg --print-architecture)"
      - name: Pack the program
        run: |
          mkdir archives "cudabox-$TARGET"
          cp LICENSE README.md "cudabox-$TARGET"
          if [ "$RUNNER_OS" = Windows ]; then
            cp "target/$TARGET/release/cudabox.exe" "cudabox-$TARGET"
            7z a "archives/cudabox-$TARGET.zip" "cudabox-$TARGET"
          else
            cp -L bin/cudabox "cudabox-$TARGET"
            tar -czf "archives/cudabox-$TARGET.tar.gz" "cudabox-$TARGET"
          fi
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: |
            archives
            wheels

  github:
    if: github.event_name == 'push'
    needs: [ci, build]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - env:
          GH_TOKEN: ${{ github.token }}
        run: |
          cd archives
          cp ../wheels/* .
          sha256sum -- * >../SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes ./* ../SHA256SUMS

  # PyPI must list this workflow, in the environment `pypi`, as a trusted publisher of the project.
  pypi:
    needs: github
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - uses: astral-sh/setup-uv@v6
      - run: uv publish --trusted-publishing always wheels/*
