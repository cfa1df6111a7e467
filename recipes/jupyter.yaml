# JupyterLab with CuPy, as a non-root user. `docker run --gpus all -p 127.0.0.1:8888:8888 jupyter` prints its address.
os: ubuntu 24.04
cuda: 13.0
frameworks: [cupy]
pip: [jupyterlab, matplotlib]
image:
  workdir: /notebooks
  user: jovyan
  cmd: jupyter lab --ip=0.0.0.0 --no-browser
  expose: [8888]
