#!/usr/bin/env python
"""Train or evaluate a model, as with Detectron2's script of the same name.

    python train_net.py --config-file configs/CenterNet2_R50_1x.yaml --num-gpus 8
    python train_net.py --config-file configs/CenterNet2_S.yaml --data path/to/data

To use custom datasets by name, register them in a file and pass it as --import.
"""

from centernet2.api.train_net import main

if __name__ == "__main__":
    main()
