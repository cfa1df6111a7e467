# A Python project. Its dependencies are installed first, following its uv.lock if it has one, and then its code is copied.
os: ubuntu 24.04
cuda: {version: 12.9, profile: runtime}
python: {project: project, extras: [train]}
steps:
  - {copy: project, to: /app, owner: app}
image: {workdir: /app, user: app, cmd: python train.py}
