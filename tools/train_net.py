#!/usr/bin/env python
"""Train or evaluate a config, with Detectron2's usual flags.

python tools/train_net.py --config-file configs/igoformer/r50_dota_v1.yaml --num-gpus 2
python tools/train_net.py --config-file configs/igoformer/small.yaml --data my_data
"""

import argparse
import logging
import sys
from pathlib import Path

import torch
from detectron2.engine import default_argument_parser, launch
from detectron2.utils import comm
from detectron2.utils.logger import setup_logger

from aerodet import allocator, api
from aerodet.config import merge_overrides, set_key
from aerodet.engine.model_file import ModelFile
from aerodet.engine.processes import device_in, leave_group, torchrun_group
from aerodet.engine.run_folder import RunFolder
from aerodet.engine.stock import set_box_type
from aerodet.engine.testing import score_datasets
from aerodet.engine.trainer import Trainer
from aerodet.errors import AerodetError
from aerodet.model_zoo import resuming_config


def run(args: argparse.Namespace) -> None:
    overrides = args.opts or []
    cfg = api.get_config(args.config_file, overrides)
    if args.resume and (begun := resuming_config(cfg.OUTPUT_DIR, args.config_file, overrides)):
        merge_overrides(cfg := begun, overrides)
    if args.data:
        set_box_type(cfg)
        api.use_folder(cfg, Path(args.data))
    for name in "aerodet", "detectron2":
        setup_logger(cfg.OUTPUT_DIR, comm.get_rank(), name=name)

    if args.eval_only:
        folder = RunFolder(Path(cfg.OUTPUT_DIR))
        file = ModelFile.open(Path(cfg.MODEL.WEIGHTS or folder.model))
        # The raster settings of training are in the model file, and seldom in the config.
        for name in "BANDS", "VALUE_RANGE", "RESOLUTION", "SCALE":
            key = f"INPUT.{name}"
            if key in file.config and key not in overrides and cfg.INPUT[name] in ((), 1):
                set_key(cfg, key, file.config[key])
        reports = score_datasets(api.load_weights(cfg, file), folder)
    else:
        reports = Trainer(cfg, resume=args.resume, overwrite=args.overwrite).train()
    for name, report in reports.items():
        logging.getLogger("aerodet").info("%s\n%s", name, report)


def main(args: argparse.Namespace) -> None:
    allocator.allow_tuning()
    try:
        run(args)
    except (AerodetError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped.")
    leave_group()  # that of `--num-gpus`


if __name__ == "__main__":
    parser = default_argument_parser(epilog=__doc__)
    parser.add_argument("--data", help="a folder of labelled images, in place of DATASETS")
    parser.add_argument("--overwrite", action="store_true", help="replace a run in OUTPUT_DIR")
    arguments = parser.parse_args()
    if not arguments.config_file:
        parser.error("--config-file is required")
    if arguments.num_gpus > max(1, torch.cuda.device_count()):
        parser.error(f"this machine has {torch.cuda.device_count()} GPUs")
    machines = arguments.num_machines, arguments.machine_rank, arguments.dist_url
    with torchrun_group(device_in(arguments.opts or [])):
        launch(main, arguments.num_gpus, *machines, args=(arguments,))
