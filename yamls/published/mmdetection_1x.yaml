# mmdetection's 1x, for a batch of 16 images. Every parameter decays. Pass steps_per_epoch.
# From open-mmlab/mmdetection at 19bceba56284d440278e80cfde1d95460330ccbb: configs/_base_/schedules/schedule_1x.py.
optimizer:
  name: optimi.SGD              # from torch-optimi, safe on bfloat16 weights. On float32, `sgd` takes the same steps
  lr: 0.02
  momentum: 0.9
  weight_decay: 1e-4            # added to the gradient
  total_steps: 12ep
  schedule:
  - {from: 0.001, to: 1, steps: 499}   # the warm-up's 500 steps include both ends
  - {name: constant}                   # until epoch 8 ends
  - {name: constant, from: 0.1, steps: 3ep}
  - {name: constant, from: 0.01, steps: 1ep}
