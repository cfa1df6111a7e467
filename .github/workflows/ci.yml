# Lints and tests every push and pull request. release.yml calls this before it releases anything.
name: ci

on:
  # A release tag is tested through release.yml.
  push:
    branches: ["**"]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the images
        run: sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet
      - name: Allow the user namespaces in which tests fill a disk and cut off the network
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      # The version is `rust-version` of Cargo.toml, so that a newer Clippy cannot fail a release.
      - name: Install Rust
        run: rustup default "$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)"
      - run: .ci/run

  # `.ci/run` checks licences, bans and sources. Advisories need a database that is kept on GitHub.
  advisories:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: EmbarkStudios/cargo-deny-action@v2
        with:
          rust-version: stable
          command: check advisories
