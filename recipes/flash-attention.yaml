# Training with FlashAttention, which is compiled once for the target GPUs and then reused from the cache.
os: ubuntu 24.04
cuda: 12.9
frameworks: {torch: 2.9}
targets: [A100, H100]
pip:
  - transformers
  - {name: flash-attn>=2.8, build-isolation: false, build-requires: [psutil], env: {MAX_JOBS: 4}}
checks:
  - {name: flash-attn, run: python -c 'import flash_attn', gpus: 0}
