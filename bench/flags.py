"""What the command lines of the benchmarks share."""

import argparse

import torch

from weightpress.backends import resolve_device


def parse(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, torch.device]:
    """The arguments, `--smoke` among them, and the device to run on."""
    parser.add_argument("--smoke", action="store_true", help="one small case; needs no GPU")
    arguments, device = parser.parse_args(), resolve_device(None)
    if device.type != "cuda" and not arguments.smoke:
        parser.error("there is no GPU here; only --smoke runs without one")
    return arguments, device
