config:
  gpufleet:fleets:
    desk: {local: true, blocks: 2}
  gpufleet:jobs:
    prep:
      commands: [python prep.py]
    sweep:
      after: prep
      matrix:
        LR: [0.001, "1e-4"]
        OPTIMIZER:
          - adam
          - sgd
        SEED: 1..3
      outputs: [model.pt, metrics/]
      commands: [python train.py --lr $LR --seed $SEED]
    report:
      after: [prep, sweep]
      outputs: report.html
      restart: no
      commands: [python report.py]
    board:
      restart: always
      ports: [6006]
      commands: [tensorboard --logdir runs]
