"""The optimizer classes. They work on their own, as those of `torch.optim` do."""

from optfactory.optim._adamw import DecoupledAdamW
from optfactory.optim._adaptive import DecoupledAdaLRLion, DecoupledClipLion
from optfactory.optim._lion import DecoupledLionW, DecoupledLionW_8bit, Lion
from optfactory.optim._mixed import MixedOptimizer
from optfactory.optim._muon import DecoupledMuon
from optfactory.optim._no_op import NoOp
from optfactory.optim._sgdw import DecoupledSGDW

__all__ = [
    "DecoupledAdaLRLion",
    "DecoupledAdamW",
    "DecoupledClipLion",
    "DecoupledLionW",
    "DecoupledMuon",
    "DecoupledSGDW",
    "Lion",
    "NoOp",
]

# A pickle names a class by its module, and this is the module that will not move.
for _class in (DecoupledLionW_8bit, MixedOptimizer, *map(globals().get, __all__)):
    _class.__module__ = __name__
