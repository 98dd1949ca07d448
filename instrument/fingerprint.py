"""Telling whether work that resumes has the model that it began with."""

import hashlib

from lenstap.instrument.anatomy import Anatomy

_SAMPLED = 1024


def weights_fingerprint(anatomy: Anatomy) -> str:
    """From an even sample of every parameter, so it is the same under any name and device."""
    total = hashlib.sha256()
    for parameter in anatomy.model.parameters():
        if not parameter.is_meta:
            flat = parameter.detach().flatten()
            # An odd stride, so that the sample does not keep to one column.
            total.update(flat[:: len(flat) // _SAMPLED | 1].float().cpu().numpy().tobytes())
    return f"{anatomy.dtype} {total.hexdigest()[:16]}"
