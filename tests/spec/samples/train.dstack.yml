type: task
python: 3.10
commands:
  - pip install torch
  - python train.py ${{ run.args }}
env:
  - EPOCHS=3
resources:
  gpu: 24GB..
  shm_size: 8GB
