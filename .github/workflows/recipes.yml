# Builds every recipe and runs the ignored tests, once a week. Unlike the ordinary tests, these
# reach NVIDIA's live repository, Ubuntu's archive and Docker Hub.
name: recipes

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cudabox:
    runs-on: ubuntu-24.04
    outputs:
      recipes: ${{ steps.list.outputs.recipes }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup update stable && cargo build --release --locked
      - uses: actions/upload-artifact@v4
        with:
          name: cudabox
          path: target/release/cudabox
      - id: list
        run: echo "recipes=$(jq -cn '$ARGS.positional' --args recipes/*.yaml)" >> "$GITHUB_OUTPUT"

  ignored-tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: rustup update stable
      - run: .ci/install ignored && echo "$PWD/target/tools/bin" >> "$GITHUB_PATH"
      # GitHub sets CI, so a test that lacks a tool fails.
      - run: cargo test --locked -- --ignored

  build:
    needs: cudabox
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        recipe: ${{ fromJSON(needs.cudabox.outputs.recipes) }}
    env:
      RECIPE: ${{ matrix.recipe }}
      CUDABOX_CACHE: /mnt/cudabox
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: cudabox
          path: bin
      - name: Make room for the image
        run: |
          sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet /opt/hostedtoolcache
          sudo install -d -o "$USER" "$CUDABOX_CACHE"
      # These runners have no GPU: nvcc compiles, the frameworks compute on the CPU, and the rest is not tested.
      - run: chmod +x bin/cudabox && bin/cudabox build "$RECIPE"
