"""A value as it comes back from a checkpoint file."""

import io

import torch


def through_file(value, weights_only=True, map_location=None):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, map_location, weights_only=weights_only)
