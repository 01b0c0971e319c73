"""The optimizer classes. They work on their own, as those of `torch.optim` do."""

from optfactory.optim._adamw import AdamW, DecoupledAdamW
from optfactory.optim._adaptive import DecoupledAdaLRLion, DecoupledClipLion
from optfactory.optim._lion import DecoupledLionW, Lion
from optfactory.optim._lion import DecoupledLionW_8bit as DecoupledLionW_8bit
from optfactory.optim._mixed import MixedOptimizer as MixedOptimizer
from optfactory.optim._muon import DecoupledMuon
from optfactory.optim._no_op import NoOp
from optfactory.optim._sgdw import DecoupledSGDW

__all__ = [
    "AdamW",
    "DecoupledAdaLRLion",
    "DecoupledAdamW",
    "DecoupledClipLion",
    "DecoupledLionW",
    "DecoupledMuon",
    "DecoupledSGDW",
    "Lion",
    "NoOp",
]
